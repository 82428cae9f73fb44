# Readies an installed system for its first boot, whatever its family, and writes the stage.

# These look for partitions to mount and for ways to offer SSH. The image says both outright.
mkdir -p "$root/etc/systemd/system-generators"
ln -s /dev/null "$root/etc/systemd/system-generators/systemd-gpt-auto-generator"
ln -s /dev/null "$root/etc/systemd/system-generators/systemd-ssh-generator"

# What systemd would otherwise do at first boot.
in_root systemd-sysusers
in_root systemd-hwdb update --usr
in_root journalctl --update-catalog
in_root ldconfig
unmount_system

# An empty machine id is filled in at boot without making it a "first boot", which would enable
# every unit by preset.
: >"$root/etc/machine-id"
echo localhost >"$root/etc/hostname"
printf '127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n' >"$root/etc/hosts"
rm -f "$root"/etc/ssh/ssh_host_* "$root"/etc/*- "$root/var/cache/ldconfig/aux-cache" \
    "$root/var/lib/dbus/machine-id" "$root/var/lib/systemd/random-seed"

pack /out/root.tar .
