# The first boot was interrupted. etcd's data stays, since other nodes may depend on it already.
if [ -d /var/lib/etcd/member ] && [ -s /etc/kubernetes/manifests/etcd.yaml ]; then
    # The cluster's quorum may need this member, which goes on running without the kubelet.
    timeout 120 sh -c 'until ss -Hltn sport = :2380 | grep -q .; do sleep 1; done' || true
fi
systemctl stop kubelet.service
find /etc/kubernetes -type f -empty -delete
find /etc/kubernetes/pki -name '*.key' ! -name sa.key -o -name '*.crt' ! -name ca.crt | while read -r file; do
    [ -e "${file%.*}.key" ] && [ -e "${file%.*}.crt" ] || rm "$file"
done
rm -rf /etc/kubernetes/*kubelet.conf /var/lib/kubelet/pki /var/lib/kubelet/*_state
