# Given: $pending. Takes the network's settings, any data disk, and the MACs in those settings. Only a new instance
# has its network set up, so the node boots as one again, with its real MACs in their place.
set -eu
file=/etc/cloud/cloud.cfg.d/90-nodekiln-network.cfg text=$1 disk=$2
shift 2
[ ! -e $file ] || exit 0
macs() {
    for device in /sys/class/net/*/device; do
        echo "$(readlink -f "$device") $(cat "${device%device}address")"
    done | sort | cut -d ' ' -f 2
}
# Terraform plugs these in after the machine has started.
until [ "$(macs | wc -l)" -ge $# ] && { [ -z "$disk" ] || [ -b "$disk" ]; }; do sleep 1; done
for mac in $(macs | head -n $#); do
    text=$(printf %s "$text" | sed "s/$1/$mac/")
    shift
done
printf '%s\n' "$text" >$file
cloud-init clean
# The next boot repeats nothing that was interrupted.
rm -f "$pending/started"
sync
# At once: any gentler way ends this script first, and cloud-init goes on to list an unformatted disk in fstab.
systemctl --force --force reboot
