# runc runs this as the nodes' owner, once a node has its namespaces and before its systemd starts.
# Takes the name of its cgroups, the id of its root, its control NIC's MAC, and each other NIC's name
# and MAC. runc's state is on standard input.
cgroup=$1 id=$2 control_mac=$3
shift 3
pid=$(sed 's/.*"pid": *\([0-9]*\).*/\1/')

# The node may make cgroups beneath its own. The files that hold its limits stay the owner's.
{ find /sys/fs/cgroup -type d -name "$cgroup" -prune -print 2>/dev/null || true; } | while IFS= read -r folder; do
    for file in . cgroup.procs cgroup.subtree_control cgroup.threads tasks; do
        [ ! -e "$folder/$file" ] || chown "$id:$id" "$folder/$file"
    done
done

# Takes our end's name, and the name and MAC of the node's end. A reboot may leave the old pair behind.
add_veth() {
    ip link delete "$1" 2>/dev/null || true
    ip link add "$1" mtu 9216 type veth peer name "$2" address "$3" mtu 1500 netns "$pid"
    ip link set "$1" addrgenmode none
}

add_veth control nodekiln0 "$control_mac"
ip address add 192.0.2.2/24 dev control
ip link set control up
while [ $# -gt 0 ]; do
    add_veth "nic$#" "$1" "$2"
    ip link set "nic$#" master hub up
    shift 2
done
