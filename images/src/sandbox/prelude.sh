set -eu -o pipefail

# The node's root file system, while a stage works on it.
root=/work/root
mkdir "$root"

# An error quotes the log from after this line.
CAUSE='==== the cause ===='

# Prints what the stage was given in secret, which is never on a disk.
read_secret() {
    cat <&3
}

in_root() {
    chroot "$root" "$@"
}

# Gives the root what its programs expect of a running system.
mount_system() {
    mount --rbind /dev "$root/dev"
    mount -t proc proc "$root/proc"
    mount -t tmpfs -o mode=755 tmpfs "$root/run"
    mount -t tmpfs -o mode=1777 tmpfs "$root/tmp"
}

unmount_system() {
    umount --lazy "$root/dev" "$root/proc" "$root/run" "$root/tmp"
}

# Lays a layer over the root.
unpack() {
    tar --extract --file "$1" --directory "$root" --numeric-owner --keep-directory-symlink \
        --xattrs --xattrs-include '*'
}

# Writes the layer $1 from the paths that follow, which are relative to the root.
pack() {
    tar --create --directory "$root" --sort name --numeric-owner --xattrs --xattrs-include '*' \
        --xattrs-exclude security.selinux --mtime "@$SOURCE_DATE_EPOCH" --clamp-mtime \
        --pax-option 'exthdr.name=%d/PaxHeaders/%f,delete=atime,delete=ctime' --file "$@"
}
