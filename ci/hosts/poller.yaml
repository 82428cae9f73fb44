# Prints a line for each request, and never retries. Its node is never drained.
apiVersion: v1
kind: Pod
metadata: { name: poller }
spec:
  nodeName: alpha
  terminationGracePeriodSeconds: 0
  containers:
    - name: poller
      image: localhost/nodekiln/toolbox:1
      imagePullPolicy: Never
      args: [-c, "while :; do wget -q -T 5 -O - http://10.43.0.80 2>&1; sleep 0.25; done"]
