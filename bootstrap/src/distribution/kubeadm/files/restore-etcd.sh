rm -rf /var/lib/nodekiln/etcd
{restore} \
    --data-dir /var/lib/nodekiln/etcd --name {name} \
    --initial-cluster {name}={peer} --initial-advertise-peer-urls {peer}
systemctl stop kubelet.service
for container in $(ctr -n k8s.io containers list -q {control_plane}); do
    # Those that have ended have no task.
    ctr -n k8s.io tasks kill -s KILL "$container" || true
done
rm -rf /var/lib/etcd/member
mv /var/lib/nodekiln/etcd/member /var/lib/etcd/member
