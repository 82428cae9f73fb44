# Writes what the image holds of the driver, for the kernel $1, into /out/survey. proof.rs reads it.
survey_gpu() (
    mkdir /out/survey
    cd /out/survey
    echo "$1" >kernel
    for name in nvidia nvidia-uvm; do
        module=$(in_root modprobe --set-version "$1" --show-depends --ignore-install --quiet $name |
            sed -n '$s/^insmod \([^ ]*\).*/\1/p') || continue
        [ -n "$module" ] || continue
        case $module in
        *.xz) xz --decompress --stdout "$root$module" ;;
        *) zstd --decompress --stdout --force "$root$module" ;;
        esac >$name.ko
        modinfo ./$name.ko >$name.info 2>&1 || true
    done

    # Each line has a part's name, its path, and the versions that its bytes state.
    part() {
        path=$(in_root readlink --canonicalize-existing "$2") || return 0
        printf '%s\t%s\t%s\n' "$1" "$path" "$(grep -aoE '[4-9][0-9]{2}(\.[0-9]{2,3}){1,2}' "$root$path" |
            sort -u | tr '\n' ' ')"
    }
    {
        in_root ldconfig -p | sed -n 's/^\s*\(libcuda\|libnvidia-ml\)\.so\.1 .*x86-64.* => /\1 /p' |
            while read -r name path; do part "$name" "$path"; done
        part nvidia-smi /usr/bin/nvidia-smi
        part fabric-manager /usr/bin/nv-fabricmanager
        part runtime "$GPU_RUNTIME"
    } >parts
    cd "$root"
    find usr -xdev -type f \( -name 'libcuda*.so.*' -o -name 'libnv*.so.*' -o -path '*/firmware/nvidia/*/gsp_*' \) \
        -printf '/%p\n' | sort >/out/survey/files
)
