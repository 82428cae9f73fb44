# Joins the layers and writes /out/disk.$FORMAT, with a copy of its kernel and initramfs.

unpack /in/os.tar
[ ! -e /in/containerd.tar ] || unpack /in/containerd.tar
unpack /in/files.tar

mount_system
for unit in $UNITS; do
    in_root systemctl enable "$unit"
done
for user in $USERS; do
    in_root useradd --system --user-group --no-create-home --shell /usr/sbin/nologin "$user"
done
unmount_system
echo "UUID=$ROOT_UUID / ext4 defaults,errors=remount-ro 0 1" >"$root/etc/fstab"

# Stamps as new as /usr tell systemd that the caches under /etc and /var are current.
touch "$root/usr" "$root/etc/.updated" "$root/var/.updated"
find "$root" -newermt "@$SOURCE_DATE_EPOCH" \
    -exec touch --no-dereference --date "@$SOURCE_DATE_EPOCH" {} +

kernel=$(printf '%s\n' "$root"/boot/vmlinuz-* | sort --version-sort | tail -n 1)
cp "$kernel" /out/vmlinuz
cp "$root/boot/initrd.img-${kernel##*/vmlinuz-}" /out/initrd.img

# In MiB. The root has a block for each file's tail, a tenth for metadata, and room for the journal
# and for a first boot that does not grow it.
bytes=$(du --summarize --bytes "$root" | cut -f 1)
inodes=$(du --summarize --inodes "$root" | cut -f 1)
root_size=$(((bytes + inodes * 4096) * 11 / 10 / 1048576 + 576))
root_start=128

disk=/out/disk.raw
truncate --size "$((root_start + root_size + 1))M" $disk
sfdisk --quiet --no-reread --no-tell-kernel $disk <<END
label: gpt
label-id: $DISK_ID
start=1MiB, size=1MiB, name=bios, uuid=$BIOS_ID, type=21686148-6449-6E6F-744E-656564454649
start=2MiB, size=126MiB, name=esp, uuid=$ESP_ID, type=C12A7328-F81F-11D2-BA4B-00A0C93EC93B
start=${root_start}MiB, size=${root_size}MiB, name=root, uuid=$ROOT_ID, type=4F68BCE3-E8CD-4DB1-96E7-FBCAF984B709
END
mke2fs -q -t ext4 -b 4096 -m 1 -J size=64 -L root -U "$ROOT_UUID" -d "$root" \
    -E "offset=$((root_start * 1048576)),hash_seed=$HASH_SEED,nodiscard,assume_storage_prezeroed=1" \
    $disk "${root_size}M"

if [ "$FORMAT" != raw ]; then
    qemu-img convert -f raw -O "$FORMAT" $disk "/out/disk.$FORMAT"
    rm $disk
fi
chmod 444 /out/*
