# Makes a first boot start again if it is cut short. cloud-init marks each of its steps as done before
# it runs the step, and a loss of power leaves the files that it has just written empty.
#
# $FIRST_BOOT_PENDING exists until cloud-init and the join have ended, and all that they wrote is on the disk.
# $FIRST_BOOT_RESUMED tells the join that it may find the remains of an earlier attempt.
pending=$FIRST_BOOT_PENDING
units=$root/etc/systemd/system
mkdir -p "$root$pending" "$units/cloud-init.target.wants" "$units/cloud-final.service.d"

cat >"$units/nodekiln-first-boot.service" <<END
[Unit]
Description=Reset cloud-init after an interrupted first boot
DefaultDependencies=no
ConditionPathExists=$pending
After=systemd-remount-fs.service
Before=cloud-init-main.service cloud-init-local.service

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/bin/sh -ec 'if [ -e $pending/started ]; then \\
    cd /var/lib/cloud && rm -rf data instance instances sem; : >$FIRST_BOOT_RESUMED; \\
    else : >$pending/started; sync $pending; fi'
END

cat >"$units/nodekiln-first-boot-done.service" <<END
[Unit]
Description=Record that the first boot has ended
DefaultDependencies=no
ConditionPathExists=$pending
After=cloud-final.service $JOIN_UNIT
Conflicts=shutdown.target

[Service]
Type=oneshot
ExecStart=/bin/sh -ec 'sync; rm -r $pending; sync ${pending%/*}'
END

# systemd has taken any unit file that was left empty for a masked unit.
cat >"$units/cloud-final.service.d/nodekiln-first-boot.conf" <<END
[Service]
ExecStartPre=/bin/sh -c '[ ! -e $FIRST_BOOT_RESUMED ] || systemctl daemon-reload'
END

for unit in nodekiln-first-boot.service nodekiln-first-boot-done.service; do
    ln -s "../$unit" "$units/cloud-init.target.wants/$unit"
done
