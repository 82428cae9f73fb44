# Imports /in/images/*.tar with the system's own containerd, and keeps its store.

unpack /in/os.tar
mount_system
cat >"$root/run/containerd.toml" <<'END'
version = 2
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
END
chroot "$root" containerd --config /run/containerd.toml --log-level warn &
daemon=$!

ctr() {
    in_root ctr --namespace k8s.io "$@"
}

tries=0
until [ -S "$root/run/containerd/containerd.sock" ]; do
    kill -0 "$daemon"
    tries=$((tries + 1))
    [ $tries -lt 2400 ] || { echo 'containerd did not start in two minutes' && exit 1; }
    sleep 0.05
done

# Once unpacked, a layer's archive would only double its size. containerd 1.6 keeps it all the same.
discard=$(ctr images import --help | sed -n 's/.*\(--discard-unpacked-layers\).*/\1/p')
for image in /in/images/*.tar; do
    ctr images import --snapshotter overlayfs $discard - <"$image"
done

# Nothing could pull these again, so the kubelet must not collect them.
for image in $(ctr images list --quiet); do
    ctr images label "$image" io.cri-containerd.image=managed io.cri-containerd.pinned=pinned
done

# Deleting a lease this way waits for the garbage collector.
ctr leases create --id collect
ctr leases delete --sync collect

kill "$daemon"
wait "$daemon"

# These record when and in what order things happened, so they are written again outside.
for database in $DATABASES; do
    mv "$root$database" /out/
done
chmod 644 /out/*.db
# Each node's containerd draws an id of its own.
rm -rf "$root/var/lib/containerd/io.containerd.grpc.v1.introspection"
pack /out/containerd.tar ./var/lib/containerd
