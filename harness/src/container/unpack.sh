# Unpacks the root file system on standard input into the working folder, as a node's root. Leaves:
#
#   root     the lower layer of every node's overlay, with an empty /var
#   var      what each node's /var starts as. It is no overlay, since containerd mounts overlays on it
#   layers   the baked images' layers, which an overlay would strip of their whiteouts
#
# So that /var is cheap to copy, its layers and large files become links to /.nodekiln.
umask 022
mkdir root layers
tar --extract --directory root --numeric-owner --warning no-timestamp \
    --xattrs --xattrs-include 'user.*' --xattrs-include security.capability
cd -P root
mkdir -p .nodekiln/layers

number=0
find var -type d -path '*.snapshotter.v1.overlayfs/snapshots/*/fs' -prune -print | while IFS= read -r layer; do
    number=$((number + 1))
    mv "$layer" "../layers/$number"
    ln -s "/.nodekiln/layers/$number" "$layer"
done
find var -type f -size +4M | while IFS= read -r file; do
    mkdir -p ".nodekiln/${file%/*}"
    mv "$file" ".nodekiln/$file"
    ln -s "/.nodekiln/$file" "$file"
done

mv var ..
mkdir var
sync --file-system .
