# Boot loaders, written with no block device. The OS family's conventions give:
#
#   $grub                            the name that GRUB's folder and programs start with
#   $efi_vendor                      where on the ESP the signed GRUB looks for its menu
#   $shim, $signed_grub              their paths in the root
#   $mok_manager                     likewise, for the program with which shim enrols a key
#   $selinux_arguments               the kernel arguments that turn SELinux on
#   initrd_of VERSION                prints the path of a kernel's initramfs
#   keep_arguments VERSION WORDS     makes kernels installed on the node boot with these words
#   list_packages                    prints "name version architecture" for each installed package

# Gives the root GRUB's modules and menu, and makes /work/core.img for the BIOS partition.
install_grub() {
    folder=/boot/$grub
    mkdir -p "$root$folder/i386-pc" "$root/boot/efi"
    cp "$root"/usr/lib/grub/i386-pc/*.mod "$root"/usr/lib/grub/i386-pc/*.lst "$root$folder/i386-pc/"
    in_root "$grub-mkimage" --format i386-pc --directory /usr/lib/grub/i386-pc \
        --prefix "(,gpt3)$folder" biosdisk part_gpt ext2 >/work/core.img

    words=$(printf '%s' "$KERNEL_ARGUMENTS" | sed 's/[;&|<>{}#]/\\&/g')
    cat >"$root$folder/grub.cfg" <<END
set timeout=0
if [ "\$grub_platform" = efi ]; then
    insmod efi_gop
fi
menuentry 'Linux $version' {
    linux /boot/vmlinuz-$version root=UUID=$ROOT_UUID $words
    initrd $(initrd_of "$version")
}
END
    keep_arguments "$version" "$words"
}

# Makes /work/esp.img of $1 MiB. Firmware with no boot entry starts EFI/BOOT/BOOTX64.EFI.
make_esp() {
    in_root cat "$shim" >/work/BOOTX64.EFI
    in_root cat "$signed_grub" >/work/grubx64.efi
    # Once mokutil has left a request, shim boots nothing unless this is beside it.
    in_root cat "$mok_manager" >/work/mmx64.efi
    cat >/work/grub.cfg <<END
search.fs_uuid $ROOT_UUID root
set prefix=(\$root)/boot/$grub
configfile \$prefix/grub.cfg
END
    # A package's files here would be hidden once the ESP is mounted.
    find "$root/boot/efi" -mindepth 1 -delete

    truncate --size "$1M" /work/esp.img
    mkfs.fat --invariant -F 32 -s 1 -n ESP -i "$(echo "$ESP_ID" | cut -c 1-8)" /work/esp.img
    mmd -i /work/esp.img ::EFI ::EFI/BOOT "::EFI/$efi_vendor"
    mcopy -i /work/esp.img /work/BOOTX64.EFI /work/grubx64.efi /work/mmx64.efi /work/grub.cfg ::EFI/BOOT
    mcopy -i /work/esp.img /work/grub.cfg "::EFI/$efi_vendor"
}

# Writes GRUB's BIOS stages to the disk $1, whose BIOS partition starts at sector 2048.
write_bios_loader() {
    patch() {
        printf "$2" | dd of="$1" bs=1 seek="$3" conv=notrunc status=none
    }
    # The MBR's code ends where the partition table starts. At 92 it holds the core's first sector,
    # and that sector holds the place of the rest at 500.
    dd if="$root/usr/lib/grub/i386-pc/boot.img" of="$1" bs=440 count=1 conv=notrunc status=none
    patch "$1" '\000\010\000\000' 92
    patch /work/core.img '\001\010\000\000' 500
    # At 102 a jump skips the cure for firmware that passes a hard disk as a floppy.
    patch "$1" '\220\220' 102
    dd if=/work/core.img of="$1" bs=1M seek=1 conv=notrunc status=none
}
