grub=grub2
efi_vendor=rocky
shim=/boot/efi/EFI/rocky/shimx64.efi
signed_grub=/boot/efi/EFI/rocky/grubx64.efi
mok_manager=/boot/efi/EFI/rocky/mmx64.efi
selinux_arguments=

initrd_of() {
    echo "/boot/initramfs-$1.img"
}

# A kernel package adds a Boot Loader Specification entry and leaves GRUB's menu alone, so the menu
# must read those entries. Its own stays last, and boots if there are none.
keep_arguments() {
    mkdir -p "$root/boot/loader/entries" "$root/etc/default" "$root/etc/kernel" "$root/etc/sysconfig"
    printf 'root=UUID=%s %s\n' "$ROOT_UUID" "$2" >"$root/etc/kernel/cmdline"
    printf 'UPDATEDEFAULT=yes\nDEFAULTKERNEL=kernel-core\n' >"$root/etc/sysconfig/kernel"
    cat >"$root/etc/default/grub" <<END
GRUB_TIMEOUT=0
GRUB_DEFAULT=saved
GRUB_ENABLE_BLSCFG=true
GRUB_CMDLINE_LINUX='$2'
END
    # Later entries are named after the machine id. A capital sorts below any of those.
    cat >"$root/boot/loader/entries/Baked-$1.conf" <<END
title Rocky Linux ($1)
version $1
linux /boot/vmlinuz-$1
initrd $(initrd_of "$1")
options root=UUID=$ROOT_UUID $2
END
    cat - "$root/boot/grub2/grub.cfg" >/work/menu <<'END'
if [ -s $prefix/grubenv ]; then
    load_env
    set default="$saved_entry"
fi
# Each entry that blscfg makes calls this first. GRUB would wait for a key after the error.
function load_video {
    insmod all_video
}
if insmod blscfg; then
    blscfg
fi
END
    cat /work/menu >"$root/boot/grub2/grub.cfg"
}

list_packages() {
    in_root rpm --query --all --queryformat '%{NAME} %|EPOCH?{%{EPOCH}:}|%{VERSION}-%{RELEASE} %{ARCH}\n' |
        sed -e '/^gpg-pubkey /d' -e 's/ 0:/ /'
}

hold_kernel_and_driver() {
    mkdir -p "$root/etc/dnf"
    [ -s "$root/etc/dnf/dnf.conf" ] || echo '[main]' >"$root/etc/dnf/dnf.conf"
    sed -i '/^\[main\]/a excludepkgs=kernel*,*nvidia*' \
        "$root/etc/dnf/dnf.conf"
}
