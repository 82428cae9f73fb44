#!/bin/busybox sh
# The initramfs: loads the drivers that this machine's devices ask for until all its disks have
# appeared, and hands over to the root file system.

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

# cloud-init turns itself off if it sees no seed, and it looks before udev has loaded any driver. So
# the root is not enough: rounds go on until one brings no new device, since one driver may bring up
# the devices of the next. Loading a driver returns once it has scanned its bus, but for USB, where
# a management controller's virtual CD takes seconds. The rounds wait three minutes in all.
known= calm=0 round=0 patience=0
[ ! -e /lib/modules/*/usb-storage.ko ] || patience=20
while [ $round -lt 900 ]; do
    round=$((round + 1)) calm=$((calm + 1))
    aliases=$(busybox cat /sys/bus/*/devices/*/modalias 2>/dev/null)
    if [ "$aliases" != "$known" ]; then
        busybox modprobe -qa $aliases 2>/dev/null
        known=$aliases calm=0
        continue
    fi
    case $root in
    /dev/*) device=$root ;;
    *) device=$(busybox findfs "$root" 2>/dev/null) ;;
    esac
    if [ -b "$device" ] && [ $calm -gt $patience ]; then
        mount -t ext4 -o "$access" "$device" /root || break
        mount -o move /dev /root/dev
        busybox umount /proc /sys
        exec /bin/busybox switch_root /root "$init" "$@"
    fi
    busybox sleep 0.2
done
echo "initramfs: cannot mount the root file system, root=$root"
exit 1
