# Makes the unpacked compiler usable, and finds the kernel that it is for.

# No package's script has run, so these alternatives are not set.
for link in awk:gawk awk:mawk cc:gcc c++:g++ ld:ld.bfd; do
    name=$root/usr/bin/${link%:*}
    [ -L "$name" ] || [ -e "$name" ] || [ ! -e "$root/usr/bin/${link#*:}" ] || ln -s "${link#*:}" "$name"
done
mkdir -p "$root/dev" "$root/proc" "$root/run" "$root/tmp"
mount_system

headers=$(cd "$root" && find usr/src -maxdepth 3 -name Module.symvers -printf '/%h\n')
release=${headers##*/}
release=${release#linux-headers-}
[ -n "$release" ] || { echo 'none of the packages holds the headers of a kernel' && exit 1; }
mkdir -p "$root/lib/modules/$release"
ln -sfn "$headers" "$root/lib/modules/$release/build"
modules=usr/lib/modules/$release/updates/nvidia
