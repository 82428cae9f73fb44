if [ -e {drop_in} ]; then
    rm -f {cache}
    pinned=$({ctr} -n k8s.io images list -q 'labels."io.cri-containerd.pinned"==pinned')
    for image in $pinned; do {ctr} -n k8s.io images label "$image" io.cri-containerd.pinned=; done
fi
