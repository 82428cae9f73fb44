# Compiles the driver with its own Makefile, and writes /out/modules.tar.

source=$(cd "$root" && find usr/src -mindepth 2 -maxdepth 2 -path '*nvidia*' -name Makefile -printf '/%h\n')
[ -n "$source" ] || { echo 'none of the packages holds the source of the driver in /usr/src' && exit 1; }
driver="the driver ${source##*-} for the kernel $release"

for patch in /in/patches/*; do
    [ -e "$patch" ] || continue
    in_root patch --directory "$source" --strip 1 --forward --batch <"$patch" ||
        { echo "the patch ${patch#/in/patches/*-} does not apply to $driver" && exit 1; }
done

# Type information is left out: it differs with the number of cores.
if ! in_root env make --directory "$source" --jobs "$(nproc)" modules "KERNEL_UNAME=$release" \
    CONFIG_DEBUG_INFO_BTF_MODULES= "DATE=date -d @$SOURCE_DATE_EPOCH" NV_BUILD_USER=root \
    NV_BUILD_HOST=localhost "KBUILD_BUILD_TIMESTAMP=@$SOURCE_DATE_EPOCH" >/work/log 2>&1; then
    cat /work/log
    echo "$CAUSE"
    echo "$driver does not compile. The first error:"
    grep -m 1 -A 2 -E '(error|ERROR):' /work/log || grep -m 1 -B 2 -F '***' /work/log || true
    echo 'Pin an older `kernel`, choose another `gpu.branch`, or add `gpu.patches`.'
    exit 1
fi

mkdir -p "$root/$modules"
find "$root$source" -name '*.ko' -exec install -m 644 {} "$root/$modules" ';'
in_root sh -c 'strip --strip-debug "$0"/*.ko' "/$modules"
pack /out/modules.tar "$modules"
