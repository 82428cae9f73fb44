# Old objects that --fix converts. Real API servers judge the result.
apiVersion: extensions/v1beta1  # since 2018
kind: Ingress
metadata:
  name: shop
spec:
  backend:
    serviceName: fallback
    servicePort: 8080  # plain HTTP
  rules:
  - host: shop.example.com
    http:
      paths:
      - path: /
        backend:
          # The port comes first here.
          servicePort: web
          serviceName: "front"
      - backend: {serviceName: api, servicePort: 80}
        path: /api
      - path: /static
        pathType: Prefix
        backend:
          resource: {apiGroup: example.com, kind: Bucket, name: assets}
---
apiVersion: "networking.k8s.io/v1beta1"
kind: IngressClass
metadata: {name: edge}
spec: {controller: example.com/edge}
---
apiVersion: apps/v1beta2
kind: Deployment
metadata: {name: front}
spec:
  selector: {matchLabels: {app: front}}
  template:
    metadata: {labels: {app: front}}
    spec: {containers: [{name: front, image: front}]}
---
apiVersion: batch/v1beta1
kind: CronJob
metadata: {name: sweep}
spec:
  schedule: "0 3 * * *"
  jobTemplate:
    spec:
      template:
        spec: {restartPolicy: Never, containers: [{name: sweep, image: sweep}]}
---
apiVersion: v1
kind: List
items:
- apiVersion: policy/v1beta1
  kind: PodDisruptionBudget
  metadata: {name: front}
  spec: {maxUnavailable: 1, selector: {matchLabels: {app: front}}}
- apiVersion: rbac.authorization.k8s.io/v1beta1
  kind: Role
  metadata: {name: reader}
  rules: [{apiGroups: [""], resources: [pods], verbs: [get]}]
- apiVersion: rbac.authorization.k8s.io/v1beta1
  kind: RoleBinding
  metadata: {name: reader}
  roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: reader}
  subjects: [{kind: ServiceAccount, name: front}]
- {apiVersion: scheduling.k8s.io/v1beta1, kind: PriorityClass, metadata: {name: high}, value: 9}
- {apiVersion: storage.k8s.io/v1beta1, kind: StorageClass, metadata: {name: fast}, provisioner: example.com/fast}
- {apiVersion: storage.k8s.io/v1beta1, kind: CSIDriver, metadata: {name: fast.example.com}, spec: {}}
- {apiVersion: coordination.k8s.io/v1beta1, kind: Lease, metadata: {name: leader}, spec: {}}
- {apiVersion: node.k8s.io/v1beta1, kind: RuntimeClass, metadata: {name: sandbox}, handler: runsc}
- {apiVersion: extensions/v1beta1, kind: NetworkPolicy, metadata: {name: deny}, spec: {podSelector: {}}}
---
apiVersion: autoscaling/v2beta2
kind: HorizontalPodAutoscaler
metadata: {name: front}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: front}
  maxReplicas: 4
  metrics: [{type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 60}}}]
---
apiVersion: flowcontrol.apiserver.k8s.io/v1beta1
kind: FlowSchema
metadata: {name: batch}
spec: {priorityLevelConfiguration: {name: workload-low}}
