# Installs the locked packages into the new root, with the tools tree's rpm.

# dracut and kernel-install would suit the initramfs and the menu to the machine that bakes. The
# latter is called by its path, and stops at a plugin that exits with 77.
stop=$root/etc/kernel/install.d/00-00-nodekiln.install
mkdir -p "$root/run/stubs" "${stop%/*}"
ln -s /usr/bin/true "$root/run/stubs/dracut"
printf '#!/bin/sh\nexit 77\n' >"$stop"
chmod 755 "$stop"

# Rocky's packages add their users in scriptlets. NVIDIA's ask for the package with the modules'
# source, whose place the compiled modules take.
root_rpm rpm --install --verbose --excludedocs --ignoresize --nosysusers ${MODULES_APART:+--nodeps} "$@"
rm "$stop"

for image in "$root"/usr/lib/modules/*/vmlinuz; do
    version=$(basename "${image%/*}")
    cp "$image" "$root/boot/vmlinuz-$version"
    in_root depmod --all "$version"
done

# A write-ahead log leaves files that differ from run to run, and even a query writes to them.
python3 - "$root$rpm_database/rpmdb.sqlite" <<'END'
import sqlite3, sys
database = sqlite3.connect(sys.argv[1])
database.executescript("PRAGMA journal_mode = DELETE; VACUUM")
database.close()
END
rm -f "$root$rpm_database"/rpmdb.sqlite-*
[ "$(list_packages | wc -l)" = $# ] ||
    { echo "the image's rpm does not find its packages in $rpm_database" && exit 1; }

echo 'LANG=C.UTF-8' >"$root/etc/locale.conf"
echo 'locale: C.UTF-8' >"$root/etc/cloud/cloud.cfg.d/10-nodekiln-locale.cfg"
# Rocky 9 prefers the sysconfig renderer, which leaves out a VLAN's id.
echo 'system_info: {network: {renderers: [network-manager]}}' \
    >"$root/etc/cloud/cloud.cfg.d/10-nodekiln-network.cfg"
ln -sf ../usr/share/zoneinfo/UTC "$root/etc/localtime"
in_root usermod --password '*' root

links='cali* cilium_* cni0 flannel* kube-ipvs0 lxc* nodelocaldns tunl* veth* vxlan.calico
    vxlan-v6.calico wg-v6.cali wireguard.cali'
mkdir -p "$root/etc/NetworkManager/conf.d"
printf '[keyfile]\nunmanaged-devices=%s\n' "$(set -f && printf 'interface-name:%s;' $links)" \
    >"$root/etc/NetworkManager/conf.d/90-kubernetes.conf"

if_present() {
    action=$1
    shift
    for unit; do
        [ ! -e "$root/usr/lib/systemd/system/$unit" ] || in_root systemctl "$action" "$unit"
    done
}
in_root systemctl set-default multi-user.target
in_root systemctl enable NetworkManager.service chronyd.service sshd.service \
    cloud-init-local.service cloud-config.service cloud-final.service
# cloud-init's releases name the other stages differently.
if_present enable cloud-init.service cloud-init-main.service cloud-init-network.service
if_present disable dnf-makecache.timer kdump.service

rm -rf "$root/boot/grub2/grub.cfg.new" "$root/etc/udev/hwdb.bin" "$root"/var/lib/rpm-state/*/* \
    "$root"/var/tmp/*
