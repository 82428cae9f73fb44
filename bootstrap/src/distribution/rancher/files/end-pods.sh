# Pods are under the kubelet's cgroup, and their shims in the unit's. A process that is still
# listed after the last round is stuck in the kernel, and dies as soon as it gets out.
for _ in $(seq 30); do
    pids=$(cd /proc; grep -lsF -e /kubepods -e /{unit} [0-9]*/cgroup | cut -d/ -f1 || true)
    [ -n "$pids" ] || break
    kill -KILL $pids 2>/dev/null || true
    sleep 1
done
# Innermost first, and lazily, since a volume's server may have been one of those pods. Nothing is
# deleted, so a mount that stays loses no data: containerd and the kubelet clean up when they start.
findmnt --raw --noheadings --output TARGET | LC_ALL=C sort -r | while read -r mount; do
    case $mount in
    /run/k3s/* | /run/netns/cni-* | /var/lib/kubelet/pods/* | /var/lib/kubelet/plugins/*)
        timeout -s KILL 30 umount --lazy --no-canonicalize "$(printf %b "$mount")" || true
        ;;
    esac
done
