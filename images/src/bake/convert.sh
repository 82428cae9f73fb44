# Writes /in/disk.raw as /out/disk.$FORMAT.

disk=/out/disk.$FORMAT
case $FORMAT in
qcow2)
    qemu-img convert -f raw -O qcow2 /in/disk.raw "$disk"
    ;;
raw.zst)
    # With any number of workers, zstd writes the same bytes.
    zstd --quiet -6 -T0 --long=27 /in/disk.raw -o "$disk"
    ;;
vmdk)
    qemu-img convert -f raw -O vmdk -o subformat=streamOptimized,adapter_type=lsilogic /in/disk.raw "$disk"
    # qemu-img draws the content id at random. The descriptor is the 20 sectors after the header.
    dd if="$disk" bs=512 skip=1 count=20 status=none | tr -d '\000' |
        sed "s/^CID=.*/CID=$CONTENT_ID/" >/work/descriptor
    truncate --size 10240 /work/descriptor
    dd if=/work/descriptor of="$disk" bs=512 seek=1 conv=notrunc status=none
    ;;
esac
chmod 444 "$disk"
