# The servers refuse a node that comes back with another password, so it must be on the disk first.
if [ ! -s /etc/rancher/node/password ]; then
    mkdir -p /etc/rancher/node
    (umask 077 && od -An -N16 -tx1 /dev/urandom | tr -d ' ' >/etc/rancher/node/password)
    sync /etc/rancher/node/password
fi
