# Lays out the sandbox and runs /in/script in it.
# Arguments: the tools tree, the input folder, the output folder, then NAME=value pairs.

echo
exec 3<&0 </dev/null >&2
tools=$1 inputs=$2 out=$3
shift 3
umask 022

mount --bind "$tools" "$tools"
cd "$tools"
mount --bind "$inputs" in
mount --bind "$out" out
mount -t proc proc proc
mount -t tmpfs -o mode=1777 tmpfs tmp
mount -t tmpfs -o mode=755 tmpfs work
mount -t tmpfs -o mode=755 tmpfs dev
for device in full null random urandom zero; do
    : >"dev/$device"
    mount --bind "/dev/$device" "dev/$device"
done
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
mkdir -m 1777 dev/shm
mount -o remount,bind,ro "$tools/in"
mount -o remount,bind,ro "$tools"

# From here on every program is a locked one.
usr/bin/busybox hostname localhost
usr/bin/busybox pivot_root . .
/usr/bin/busybox umount -l .
cd /work
exec /usr/bin/env -i PATH=/usr/sbin:/usr/bin HOME=/root LC_ALL=C.UTF-8 TZ=UTC "$@" \
    /usr/bin/dash /in/script
