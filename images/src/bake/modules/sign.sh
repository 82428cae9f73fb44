# Signs the modules of /in/modules.tar, and writes /out/modules.tar.

unpack /in/modules.tar
read_secret >"$root/run/key"
cp /in/certificate "$root/run/certificate"
for module in "$root/$modules"/*.ko; do
    in_root "$headers/scripts/sign-file" sha256 /run/key /run/certificate "${module#"$root"}" || {
        echo 'The key must be unencrypted PEM, and the certificate must be its own, in PEM or DER.'
        exit 1
    }
done
pack /out/modules.tar "$modules"
