# Writes $root and its boot loaders as /out/disk.raw.

copy_xattrs >/work/xattrs
cat /in/image-fixes >>/work/xattrs
[ "$SELINUX" = false ] || label_files >>/work/xattrs

# In MiB.
root_start=128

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
