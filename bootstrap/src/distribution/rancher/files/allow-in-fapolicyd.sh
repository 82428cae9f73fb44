# fapolicyd lets only the programs of packages run.
if systemctl is-active --quiet fapolicyd.service; then
    rules=$(printf 'allow perm=any all : %s\n' path=/usr/local/bin/{name} \
        dir=/opt/cni/ dir=/run/k3s/ dir=/var/lib/kubelet/ dir=/var/lib/rancher/)
    place /etc/fapolicyd/rules.d/80-nodekiln.rules 644 root "$rules"$'\n'
    fagenrules --load
    systemctl restart fapolicyd.service
fi
