apiVersion: v1
kind: ConfigMap
metadata: { name: marker }
data: { value: before-the-backup }
---
apiVersion: v1
kind: Service
metadata: { name: web }
spec:
  clusterIP: 10.43.0.80
  selector: { app: web }
  ports: [{ port: 80, targetPort: 8080 }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: web }
spec:
  minAvailable: 1
  selector: { matchLabels: { app: web } }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: web }
spec:
  replicas: 2
  selector: { matchLabels: { app: web } }
  template:
    metadata: { labels: { app: web } }
    spec:
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector: { matchLabels: { app: web } }
      containers:
        - name: web
          image: localhost/nodekiln/toolbox:1
          imagePullPolicy: Never
          args: [-c, "echo hello >/tmp/index.html; trap 'exit 0' TERM; httpd -f -p 8080 -h /tmp & wait"]
          readinessProbe: { tcpSocket: { port: 8080 }, periodSeconds: 1, timeoutSeconds: 3, failureThreshold: 10 }
          # An evicted replica answers until every kube-proxy has dropped it.
          lifecycle: { preStop: { exec: { command: [sleep, "5"] } } }
