# Lists the files of the disks /in/a and /in/b, in /out/a and /out/b: a path, a tab, and one fact
# about it on each line.

for side in a b; do
    disk=/out/$side.raw
    case $FORMAT in
    raw) disk=/in/$side ;;
    raw.zst) zstd --quiet --decompress --long=27 "/in/$side" -o "$disk" ;;
    tar) tar --extract --file "/in/$side" --directory "$root" --numeric-owner ;;
    *) qemu-img convert -f "$FORMAT" -O raw "/in/$side" "$disk" ;;
    esac
    if [ "$FORMAT" != tar ]; then
        debugfs -R "rdump / $root" "$disk?offset=$((128 * 1048576))"
        mcopy -s -n -i "$disk@@2M" ::EFI "$root/boot/efi/"
    fi
    (
        cd "$root"
        find . -mindepth 1 -printf '/%P\t%y %m %U:%G %l\n'
        find . -type f -path './boot/efi/*' -prune -o -type f -printf '/%P\tdated %Ts\n'
        find . -type f -exec sha256sum --zero {} + | tr '\000' '\n' | sed 's/^\([0-9a-f]*\)  \.\(.*\)/\2\t\1/'
    ) >"/out/$side"
    find "$root" -mindepth 1 -delete
    rm -f "/out/$side.raw"
done
