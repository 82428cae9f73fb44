# Puts the files of the given packages into the new root, without dpkg.
lay_out() {
    # Older releases ship files in /bin and /lib, and expect those to be links already.
    for folder in bin lib lib64 sbin; do
        mkdir -p "$root/usr/$folder"
        ln -s "usr/$folder" "$root/$folder"
    done
    for package; do
        dpkg-deb --fsys-tarfile "$package" |
            tar --extract --keep-directory-symlink --directory "$root" \
                --exclude ./usr/share/doc --exclude ./usr/share/info \
                --exclude ./usr/share/locale --exclude ./usr/share/man
    done
}
