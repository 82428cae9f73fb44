apiVersion: v1
kind: Service
metadata: {name: web6, namespace: nodekiln-e2e}
spec:
  clusterIP: "fd00:43::80"
  ipFamilies: [IPv6]
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080}]
