# Puts back Debian's own initramfs and generators, and leaves the OCI images as archives.
rm -r /var/lib/containerd/* /etc/systemd/system-generators/* /boot/initrd.img-*
update-initramfs -c -k all
tar -xf /var/lib/bundle.tar -C /var/lib images
rm /var/lib/bundle.tar
