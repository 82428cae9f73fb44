# Finishes a node's folder, which is the working one. Takes the unpacked image, the id of the node's
# root, and the node's data folder if it has one.
image=$1 id=$2 data=${3:-}
umask 022
mkdir root work layers share data
cp -a --reflink=auto "$image/var" var
# cloud-init formats this in place of the data disk.
truncate --size 8M placeholder
chmod 755 .
chmod -R u=rwX,go=rX upper
chown -R "$id:$id" upper seed placeholder
if [ -n "$data" ] && [ ! -e "$data" ]; then
    mkdir "$data"
    chown "$id:$id" "$data"
fi
