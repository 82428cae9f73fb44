# Installs the locked packages into the new root.

export DEBIAN_FRONTEND=noninteractive DEBCONF_NONINTERACTIVE_SEEN=true

# dpkg can't run until its own dependencies are there.
lay_out /in/bootstrap/*.deb
mount_system
mkdir "$root/run/in"
mount --bind /in "$root/run/in"

cat >"$root/etc/dpkg/dpkg.cfg.d/nodekiln" <<'END'
path-exclude=/usr/share/doc/*
path-include=/usr/share/doc/*/copyright
path-exclude=/usr/share/info/*
path-exclude=/usr/share/locale/*
path-exclude=/usr/share/man/*
path-include=/usr/share/man/man[0-9]
END
printf '#!/bin/sh\nexit 101\n' >"$root/usr/sbin/policy-rc.d"
chmod 755 "$root/usr/sbin/policy-rc.d"
echo 'LANG=C.UTF-8' >"$root/etc/locale.conf"
: >"$root/var/lib/dpkg/status"

in_root sh -c 'dpkg --install --force-depends /run/in/bootstrap/base-passwd_*.deb'
in_root sh -c 'dpkg --install --force-depends --skip-same-version /run/in/bootstrap/*.deb'

# These would suit the initramfs to the machine that bakes.
makers='/usr/sbin/mktirfs /usr/sbin/update-initramfs'
for maker in $makers; do
    in_root dpkg-divert --local --no-rename --add "$maker"
    ln -s /usr/bin/true "$root$maker"
done

# apt has no sources. It only puts these files in the order that their dependencies need.
in_root sh -c 'apt-get install --yes --no-install-recommends -o APT::Sandbox::User=root \
    -o Dpkg::Use-Pty=false /run/in/packages/*.deb $(ls -d /run/in/local/* 2>/dev/null)'
test -z "$(in_root dpkg --audit)"

rm "$root/usr/sbin/policy-rc.d"
for maker in $makers; do
    rm "$root$maker"
    in_root dpkg-divert --local --rename --remove "$maker"
done

if [ -d "$root/usr/lib/cni" ]; then
    # Links in a real folder, so that a CNI add-on can put its own plugins beside them.
    mkdir -p "$root/opt/cni/bin"
    in_root sh -c 'ln -s /usr/lib/cni/* /opt/cni/bin/'
fi

in_root systemctl enable systemd-networkd.service systemd-resolved.service systemd-timesyncd.service
for unit in apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer e2scrub_all.timer \
    e2scrub_reap.service motd-news.timer; do
    [ ! -e "$root/usr/lib/systemd/system/$unit" ] || in_root systemctl disable "$unit"
done
in_root systemctl mask man-db.timer
ln -sf ../run/systemd/resolve/stub-resolv.conf "$root/etc/resolv.conf"

rm -rf "$root"/var/cache/apt/*.bin "$root"/var/cache/debconf/*-old "$root"/var/lib/dpkg/*-old \
    "$root"/var/log/apt/* "$root"/var/log/alternatives.log "$root"/var/log/dpkg.log

# Before Debian 13 this is a file of its own. With no locale in it, cloud-init fails to set en_US.
in_root sh -c 'echo LANG=C.UTF-8 >/etc/default/locale'
