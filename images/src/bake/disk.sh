# Joins the layers, applies the profile's additions, and writes /out/disk.raw, with a copy of its
# kernel and initramfs and a list of its packages.

for layer in os modules files; do
    [ ! -e "/in/$layer.tar" ] || unpack "/in/$layer.tar"
done
mount_system
in_root sh -e </in/before-files || { echo "the profile's users, groups or folders cannot be made" && exit 1; }
unmount_system
unpack /in/custom.tar
find /out/large -type f -printf '%P\n' | while IFS= read -r path; do
    place=$root$(in_root realpath "/$path")
    setfattr --remove system.posix_acl_access "/out/large/$path" 2>/dev/null || true
    chown 0:0 "/out/large/$path"
    chmod --reference "$place" "/out/large/$path"
    touch --reference "$place" "/out/large/$path"
    mount --bind "/out/large/$path" "$place"
done

mount_system
for user in $USERS; do
    in_root useradd --system --user-group --no-create-home --shell /usr/sbin/nologin "$user"
done
in_root sh -e </in/after-files || { echo "a file's owner is neither the OS's nor in the profile's \`users\`" && exit 1; }
cat >"$root/etc/fstab" <<END
UUID=$ROOT_UUID / ext4 defaults,errors=remount-ro 0 1
PARTUUID=$ESP_ID /boot/efi vfat umask=0077,nofail 0 0
END
if [ "$SELINUX" = true ]; then
    sed -i 's/^SELINUX=.*/SELINUX=enforcing/' "$root/etc/selinux/config"
    rm -f "$root/.autorelabel"
    KERNEL_ARGUMENTS="$KERNEL_ARGUMENTS${selinux_arguments:+ $selinux_arguments}"
elif [ -f "$root/etc/selinux/config" ]; then
    sed -i 's/^SELINUX=.*/SELINUX=disabled/' "$root/etc/selinux/config"
fi

for script in /in/scripts/*; do
    [ -e "$script" ] || continue
    install -m 755 "$script" "$root/run/script"
    shell=
    [ "$(head -c 2 "$script")" = '#!' ] || shell='/bin/sh -e'
    in_root env -i PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin HOME=/root LC_ALL=C.UTF-8 \
        TZ=UTC "SOURCE_DATE_EPOCH=$SOURCE_DATE_EPOCH" $shell /run/script ||
        { echo "the profile's script ${script#/in/scripts/*-} failed" && exit 1; }
done
while read -r action unit; do
    in_root systemctl "$action" "$unit"
done </in/units

kernel=$(printf '%s\n' "$root"/boot/vmlinuz-* | sort --version-sort | tail -n 1)
version=${kernel##*/vmlinuz-}
if [ "${GPU_RUNTIME+set}" ]; then
    in_root depmod "$version"
    in_root ldconfig
    rm -f "$root/var/cache/ldconfig/aux-cache"
    hold_kernel_and_driver
    survey_gpu "$version"
fi
if [ "$INITRAMFS" = initramfs-tools ]; then
    # It would look for these on the machine that bakes.
    printf 'FSTYPE=ext4\nRESUME=none\n' >"$root/etc/initramfs-tools/conf.d/00-nodekiln"
    in_root mkinitramfs -d /etc/initramfs-tools -o "$(initrd_of "$version")" "$version"
fi
cp "$kernel" /out/vmlinuz
cp "$root$(initrd_of "$version")" /out/initrd.img
printf 'root=UUID=%s %s' "$ROOT_UUID" "$KERNEL_ARGUMENTS" >/out/cmdline
list_packages | sort >/out/packages.txt

# In MiB.
esp_size=126
root_start=128
install_grub
make_esp $esp_size
unmount_system
check_hygiene /in/host-name /in/mirrors /in/custom-paths

lay_out_layer() {
    mkdir -p "$2"
    tar --extract --file "$1" --directory "$2" --numeric-owner --warning no-timestamp
}
if [ -e /in/containerd.tar ]; then
    unpack /in/containerd.tar
    # shellcheck source=/dev/null
    . /in/lay-out-images
    mount_system
    in_root sh -e </in/after-images
    unmount_system
fi

# Stamps as new as /usr tell systemd that the caches under /etc and /var are current.
# shellcheck disable=SC2174
mkdir -p -m 700 "$root/lost+found"
touch "$root/usr" "$root/etc/.updated" "$root/var/.updated"
copy_xattrs >/work/xattrs
[ ! -e /in/image-fixes ] || cat /in/image-fixes >>/work/xattrs
[ "$SELINUX" = false ] || label_files >>/work/xattrs
find "$root" -newermt "@$SOURCE_DATE_EPOCH" \
    -exec touch --no-dereference --date "@$SOURCE_DATE_EPOCH" {} +

# The root has a block for each file's tail, a tenth for metadata, and room for the journal and for
# a first boot that does not grow it.
bytes=$(find "$root" -type f -printf '%i %s\n' | sort -u | busybox awk '{ sum += $2 } END { printf "%.0f", sum }')
inodes=$(du --summarize --inodes "$root" | cut -f 1)
root_size=$(((bytes + inodes * 4096) * 11 / 10 / 1048576 + 576))

disk=/out/disk.raw
truncate --size "$((root_start + root_size + 1))M" $disk
sfdisk --quiet --no-reread --no-tell-kernel $disk <<END
label: gpt
label-id: $DISK_ID
start=1MiB, size=1MiB, name=bios, uuid=$BIOS_ID, type=21686148-6449-6E6F-744E-656564454649
start=2MiB, size=${esp_size}MiB, name=esp, uuid=$ESP_ID, type=C12A7328-F81F-11D2-BA4B-00A0C93EC93B
start=${root_start}MiB, size=${root_size}MiB, name=root, uuid=$ROOT_ID, type=4F68BCE3-E8CD-4DB1-96E7-FBCAF984B709
END
write_bios_loader $disk
dd if=/work/esp.img of=$disk bs=4096 seek=512 conv=notrunc,sparse status=none

# The two features are newer than the GRUB and e2fsprogs of Ubuntu 22.04 and Rocky 9.
offset=$((root_start * 1048576))
mke2fs -q -t ext4 -b 4096 -I 256 -m 1 -J size=64 -L root -U "$ROOT_UUID" -d "$root" \
    -O ^orphan_file,^metadata_csum_seed \
    -E "offset=$offset,hash_seed=$HASH_SEED,nodiscard,assume_storage_prezeroed=1,no_copy_xattrs" \
    $disk "${root_size}M"
run_debugfs "$disk?offset=$offset" /work/xattrs
find /out -maxdepth 1 -type f -exec chmod 444 {} +
