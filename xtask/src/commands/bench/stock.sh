# Puts back Debian's own initramfs and generators, and leaves the OCI images as archives.
rm -r /etc/systemd/system-generators/*
for initrd in /boot/initrd.img-*; do
    mkinitramfs -o "$initrd" "${initrd#*.img-}"
done
tar -xf /var/lib/bundle.tar -C /var/lib images
rm /var/lib/bundle.tar
