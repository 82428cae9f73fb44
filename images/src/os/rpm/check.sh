# Readies the new root for rpm, and checks the signatures of /in/packages/*.

verified=all

# The plugins act on the machine that bakes. The mounted folders are not rpm's to change.
root_rpm() {
    program=$1
    shift
    RPM_SEQUOIA_CRYPTO_POLICY=/in/sequoia.toml "$program" --root "$root" --dbpath "$rpm_database" --noplugins \
        --define '_db_backend sqlite' --define "_pkgverify_level $verified" \
        --define '_install_langs C' --define '_netsharedpath /dev:/proc' \
        --define '_install_script_path /run/stubs:/usr/sbin:/usr/bin:/sbin:/bin' "$@"
}

mkdir -p "$root/dev" "$root/run" "$root$rpm_database"
mkdir -m 555 "$root/proc"
mkdir -m 1777 "$root/tmp"
mount_system

for key in /in/keys/*; do
    case $key in
    *.asc) cat "$key" ;;
    *) printf -- '-----%s PGP PUBLIC KEY BLOCK-----\n%b' BEGIN "\n$(base64 -w 64 "$key")\n" END '' ;;
    esac >/work/key.asc
    root_rpm rpmkeys --import /work/key.asc ||
        { echo "rpm cannot use ${key##*/}, the key of that repository" && exit 1; }
done
if ! root_rpm rpmkeys --checksig /in/packages/* >/work/signatures; then
    grep -v ': digests signatures OK$' /work/signatures | sed 's|^/in/packages/||'
    echo "These packages are not signed by any repository's key. Check the keys in the profile."
    exit 1
fi
# The profile's own files need no signature, since the lock has their digests.
set -- /in/packages/*
if [ -d /in/local ]; then
    verified=digest
    set -- "$@" /in/local/*
fi
