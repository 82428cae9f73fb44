# Checks /in/payloads/<node>/ against the schemas of the system's cloud-init.

unpack /in/os.tar
mount_system
cp -r /in/payloads "$root/run/payloads"
cd "$root/run/payloads"
# cloud-init 22 has no schema for the network.
options=$(in_root cloud-init schema --help)
for node in *; do
    in_root cloud-init schema --config-file "/run/payloads/$node/user-data"
    [ "${options#*--schema-type}" != "$options" ] || continue
    in_root cloud-init schema --schema-type network-config \
        --config-file "/run/payloads/$node/network-config"
done
