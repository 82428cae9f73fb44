rm -rf /usr/local/bin/kube* /var/lib/containerd/* /opt/cni /etc/modules-load.d/kubernetes.conf \
    /etc/sysctl.d/90-kubernetes.conf
echo 'version = 2' >/etc/containerd/config.toml
# The bake goes on to enable this unit, and leaves one without an [Install] section alone.
printf '[Service]\nExecStart=true\n' >/etc/systemd/system/kubelet.service
