# Gives each kernel an initramfs of BusyBox, /in/init and the drivers of disks and CDs.

# Those that this kernel lacks or has built in are passed over.
drivers='ahci ata_piix crc32c_generic ext4 hv_storvsc mptspi nvme pci_hyperv sd_mod sr_mod
    sym53c8xx virtio_blk virtio_mmio virtio_pci virtio_scsi vmw_pvscsi xen_blkfront'
[ "$PLATFORM" != metal ] || drivers="$drivers aacraid hpsa isci megaraid_sas mpi3mr mpt3sas smartpqi uas
    usb_storage vmd xhci_pci"

# Prints the folder $1 as a cpio archive.
archive() {
    find "$1" -exec touch --no-dereference --date "@$SOURCE_DATE_EPOCH" {} +
    (cd "$1" && find . | sort | cpio --create --format newc --reproducible --quiet)
}

# The kernel looks for microcode in an uncompressed archive at the start of the initramfs.
microcode=/work/early/kernel/x86/microcode
for vendor in amd:AuthenticAMD intel:GenuineIntel; do
    for file in "$root/usr/lib/firmware/${vendor%:*}-ucode"/*; do
        case $file in *.asc | *README*) continue ;; esac
        [ -f "$file" ] || continue
        mkdir -p $microcode
        zstd --decompress --stdout --force "$file" >>"$microcode/${vendor#*:}.bin"
    done
done

for kernel in "$root"/boot/vmlinuz-*; do
    version=${kernel##*/vmlinuz-}
    tree=/work/initramfs-$version
    modules=$tree/lib/modules/$version
    mkdir -p "$modules" "$tree/bin" "$tree/dev" "$tree/proc" "$tree/root" "$tree/sys"
    cp /usr/bin/busybox "$tree/bin/busybox"
    install -m 755 /in/init "$tree/init"

    # Modules go in uncompressed: unpacking xz is the slowest part of loading one.
    for driver in $drivers; do
        in_root modprobe --set-version "$version" --show-depends --quiet "$driver" || true
    done | sed -n 's/^insmod \([^ ]*\).*/\1/p' | sort -u | while read -r module; do
        name=${module##*/}
        case $name in
        *.xz) xz --decompress --stdout "$root$module" >"$modules/${name%.xz}" ;;
        *.zst) zstd --decompress --stdout "$root$module" >"$modules/${name%.zst}" ;;
        *) cp "$root$module" "$modules/" ;;
        esac
    done
    busybox depmod -b "$tree" "$version"

    {
        [ ! -d /work/early ] || archive /work/early
        archive "$tree" | zstd -9 --single-thread
    } >"$root$(initrd_of "$version")"
done
