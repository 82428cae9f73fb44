end_containers() {{
    pids=$(ctr -n k8s.io tasks list | {{ grep -F "$(ctr -n k8s.io containers list -q "$@" | grep . || echo none)" || true; }} |
        awk '$3 == "RUNNING" {{ print $2 }}')
    for pid in $pids; do kill $pid || true; done
    for pid in $pids; do timeout 90 tail --pid $pid -s 0.1 -f /dev/null || kill -KILL $pid; done
}}
config=/run/nodekiln-kubeadm.yaml
{kubectl} -n kube-system get configmap kubeadm-config -o 'jsonpath={{.data.ClusterConfiguration}}' >$config
printf '\n---\n%s' {own} >>$config
kubeadm certs renew all --config $config
systemctl daemon-reload
trap 'systemctl start kubelet.service' EXIT
systemctl stop kubelet.service
kubeadm init phase control-plane all --config $config
end_containers {leaders}
# Their successors need not wait for these leases to run out.
{kubectl} -n kube-system get leases -o 'jsonpath={{range .items[*]}}{{.metadata.name}} {{.spec.holderIdentity}}{{"\n"}}{{end}}' |
    while read -r lease holder; do
        case "$lease $holder" in "kube-controller-manager $(uname -n)_"* | "kube-scheduler $(uname -n)_"*)
            {kubectl} -n kube-system patch lease $lease --type json -p "[
                {{\"op\": \"test\", \"path\": \"/spec/holderIdentity\", \"value\": \"$holder\"}},
                {{\"op\": \"replace\", \"path\": \"/spec/holderIdentity\", \"value\": \"\"}}]" || true
        esac
    done
end_containers {api_server}
end_containers {etcd}
systemctl start kubelet.service
{starting}if ! timeout 300 bash -c 'until (: <{port}) && {kubectl} -n kube-system get pod {pod} -o "jsonpath={{.spec.containers[0].image}}" |
    grep -q ":{version}$"; do sleep 1; done 2>/dev/null'; then
    cp {backup}/files/etc/kubernetes/manifests/kube-* /etc/kubernetes/manifests/
    echo 'the new API server did not start, so the old manifests are back'
    exit 1
fi
