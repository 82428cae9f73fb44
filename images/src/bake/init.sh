#!/bin/busybox sh
# The initramfs: loads the drivers that this machine's devices ask for until the root file system
# appears, and hands over to it.

export PATH=/bin
mount() { /bin/busybox mount "$@"; }
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
exec </dev/console >/dev/console 2>&1

root= access=ro init=/sbin/init
read -r arguments </proc/cmdline
for argument in $arguments; do
    case $argument in
    root=*) root=${argument#root=} ;;
    init=*) init=${argument#init=} ;;
    ro | rw) access=$argument ;;
    esac
done

# Some kernels have the file system and its checksum as modules.
busybox modprobe -qa crc32c_generic ext4 2>/dev/null

# Virtio comes first because it is the common case and needs the least. Later rounds try every
# bus, since one driver may bring up the devices of the next. They wait three minutes in all.
buses=virtio round=0
while [ $round -lt 900 ]; do
    aliases=$(busybox cat /sys/bus/$buses/devices/*/modalias 2>/dev/null)
    [ -z "$aliases" ] || busybox modprobe -qa $aliases 2>/dev/null
    case $root in
    /dev/*) device=$root ;;
    *) device=$(busybox findfs "$root" 2>/dev/null) ;;
    esac
    if [ -b "$device" ]; then
        mount -t ext4 -o "$access" "$device" /root || break
        mount -o move /dev /root/dev
        busybox umount /proc /sys
        exec /bin/busybox switch_root /root "$init" "$@"
    fi
    [ $round -lt 2 ] || busybox sleep 0.2
    buses='*' round=$((round + 1))
done
echo "initramfs: cannot mount the root file system, root=$root"
exit 1
