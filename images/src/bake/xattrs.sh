# Extended attributes go into the file system through debugfs. That needs no privilege, and keeps
# out the labels that a host with SELinux puts on every file.

# Prints the debugfs commands that copy the root's attributes.
copy_xattrs() {
    (cd "$root" && find . -print0 | sort --zero-terminated |
        xargs -0 getfattr --no-dereference --dump --match - --encoding hex --absolute-names) |
        busybox awk '
            /^# file: / {
                path = "/" substr($0, 11)
                gsub(/\\134/, "\\", path)
                gsub(/"/, "\"\"", path)
            }
            /^[a-z].*=/ && !/^security\.selinux=/ {
                at = index($0, "=")
                value = substr($0, at + 3)
                gsub(/../, "\\\\x&", value)
                printf "ea_set \"%s\" \"%s\" \"%s\"\n", path, substr($0, 1, at - 1), value
            }' | sort
}

# Prints the debugfs commands that label every file as the root's own policy says.
label_files() {
    policy=$(sed -n 's/^SELINUXTYPE=//p' "$root/etc/selinux/config")
    for kind in d:dir f:file l:link c:chr_file b:blk_file p:pipe s:sock_file; do
        find "$root" -type "${kind%:*}" -printf '/%P\0' | sort --zero-terminated |
            xargs -0 --no-run-if-empty chroot "$root" matchpathcon -N -m "${kind#*:}" \
                -f "/etc/selinux/$policy/contexts/files/file_contexts"
    done | busybox awk -F '\t' '
        $2 != "<<none>>" {
            gsub(/"/, "\"\"", $1)
            printf "ea_set \"%s\" security.selinux \"%s\\000\"\n", $1, $2
        }'
}

# Runs the commands in the file $2 on the file system $1. debugfs exits 0 whatever happens.
run_debugfs() {
    debugfs -w -f "$2" "$1" 2>/work/debugfs.errors >/dev/null
    if grep -v '^debugfs [0-9]' /work/debugfs.errors; then
        return 1
    fi
}
