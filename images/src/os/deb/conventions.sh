grub=grub
shim=/usr/lib/shim/shimx64.efi.signed
signed_grub=/usr/lib/grub/x86_64-efi-signed/grubx64.efi.signed
case $efi_vendor in
# Debian's file without the suffix is unsigned.
debian) mok_manager=/usr/lib/shim/mmx64.efi.signed ;;
ubuntu) mok_manager=/usr/lib/shim/mmx64.efi ;;
esac
selinux_arguments=security=selinux

initrd_of() {
    echo "/boot/initrd.img-$1"
}

keep_arguments() {
    mkdir -p "$root/etc/default/grub.d"
    printf "GRUB_TIMEOUT=0\nGRUB_CMDLINE_LINUX_DEFAULT=\nGRUB_CMDLINE_LINUX='%s'\n" "$2" \
        >"$root/etc/default/grub.d/90-nodekiln.cfg"
}

list_packages() {
    in_root dpkg-query --show --showformat '${db:Status-Status} ${Package} ${Version} ${Architecture}\n' |
        sed -n 's/^installed //p'
}

hold_kernel_and_driver() {
    list_packages | sed -En 's/^(linux-(image|modules)[^ ]*|[^ ]*nvidia[^ ]*|lib(cuda|nv)[^ ]*) .*/\1 hold/p' |
        in_root dpkg --set-selections
    rm -f "$root"/var/lib/dpkg/*-old "$root/var/log/dpkg.log"
}
