#!/bin/sh
# The baked images are in the store of the usual snapshotter. A node that uses another, or has
# mounted a disk over that store, must import them from their archives.
set -eu
if [ ! -d {store}/io.containerd.snapshotter.v1.overlayfs ] ||
    cat {config} {config}.d/* 2>/dev/null |
    grep -E '^"?(snapshotter|container-runtime-endpoint|docker)"?:' | grep -qvE 'overlayfs"?$|false'; then
    rm -f {cache}
fi
