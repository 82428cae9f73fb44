#!/bin/sh
# Makes the VMs of cluster {cluster}. Copy this folder to a Proxmox VE host, and run as root:
#
#     ./proxmox.sh /path/to/disk.qcow2
#
# VMs that exist are left alone, so run it again after adding nodes. Any of the variables below can
# be set in the environment. The snippets hold the cluster's secrets.
set -eu
image=$(realpath "${{1:?give the path of the image}}")
cd "$(dirname "$0")"

: "${{STORAGE:=local-lvm}}"
: "${{SNIPPET_STORAGE:=local}}"
: "${{SNIPPET_FOLDER:=/var/lib/vz/snippets}}"
{bridges}
id_of() {{
    qm list | awk -v name="$1" '$2 == name {{ print $1; exit }}'
}}

# The template is named after the image's bytes, so a new image never clones an old one.
template_name=nodekiln-$(sha256sum "$image" | cut -c 1-12)
template=$(id_of "$template_name")
if [ -z "$template" ]; then
    template=$(pvesh get /cluster/nextid)
    qm create "$template" --name "$template_name" --ostype l26 --cpu host --scsihw virtio-scsi-pci \
        --scsi0 "$STORAGE:0,import-from=$image" --ide2 "$STORAGE:cloudinit" --ciupgrade 0 \
        --boot order=scsi0 --serial0 socket --vga serial0
    qm template "$template"
fi

node() {{
    name=$1 disk=$2
    shift 2
    mkdir -p "$SNIPPET_FOLDER"
    for part in user-data meta-data network-config; do
        install -m 600 "$name/$part" "$SNIPPET_FOLDER/$name-$part.yaml"
    done
    [ -z "$(id_of "$name")" ] || return 0
    id=$(pvesh get /cluster/nextid)
    snippet=$SNIPPET_STORAGE:snippets/$name
    qm clone "$template" "$id" --name "$name" --full 1
    qm set "$id" "$@" --cicustom \
        "user=$snippet-user-data.yaml,meta=$snippet-meta-data.yaml,network=$snippet-network-config.yaml"
    qm disk resize "$id" scsi0 "$disk"
    qm start "$id"
}}

