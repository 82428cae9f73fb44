#!/bin/sh
# Makes the VMs of cluster {cluster}. Copy this folder to a Proxmox VE host, and run as root:
#
#     ./proxmox.sh /path/to/disk.qcow2
#
# VMs that exist are left alone, so run it again after adding nodes. Any of the variables below can
# be set in the environment. A pool with its own profile takes its image from IMAGE_<POOL>. The
# snippets hold the cluster's secrets.
set -eu
image=${{1:?give the path of the image}} start=$PWD
cd "$(dirname "$0")"

: "${{STORAGE:=local-lvm}}"
: "${{SNIPPET_STORAGE:=local}}"
: "${{SNIPPET_FOLDER:=/var/lib/vz/snippets}}"
{bridges}
id_of() {{
    qm list | awk -v name="$1" '$2 == name {{ print $1; exit }}'
}}

# A template is named after its image's bytes, so a new image never clones an old one.
template_of() {{
    sum=$(cd "$start" && sha256sum "$1")
    name=nodekiln-$(echo "$sum" | cut -c 1-12)
    id=$(id_of "$name")
    if [ -z "$id" ]; then
        id=$(pvesh get /cluster/nextid)
        qm create "$id" --name "$name" --ostype l26 --cpu host --scsihw virtio-scsi-pci \
            --scsi0 "$STORAGE:0,import-from=$(cd "$start" && realpath "$1")" --ide2 "$STORAGE:cloudinit" \
            --ciupgrade 0 --boot order=scsi0 --serial0 socket --vga serial0 >&2
        qm template "$id" >&2
    fi
    echo "$id"
}}
template=$(template_of "$image")

node() {{
    from=$1 name=$2 disk=$3
    shift 3
    mkdir -p "$SNIPPET_FOLDER"
    for part in user-data meta-data network-config; do
        install -m 600 "$name/$part" "$SNIPPET_FOLDER/$name-$part.yaml"
    done
    [ -z "$(id_of "$name")" ] || return 0
    id=$(pvesh get /cluster/nextid)
    snippet=$SNIPPET_STORAGE:snippets/$name
    qm clone "$from" "$id" --name "$name" --full 1
    qm set "$id" "$@" --cicustom \
        "user=$snippet-user-data.yaml,meta=$snippet-meta-data.yaml,network=$snippet-network-config.yaml"
    qm disk resize "$id" scsi0 "$disk"
    qm start "$id"
}}

