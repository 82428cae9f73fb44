apiVersion: v1
kind: ServiceAccount
metadata: { name: "agent-{{ cluster.name }}", namespace: kube-system }
