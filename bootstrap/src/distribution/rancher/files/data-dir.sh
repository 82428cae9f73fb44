folder={folder}
if ! mountpoint -q {usual}; then
    # What an earlier machine left would pass for this one's identity.
    [ -z "$(ls -A "$folder" 2>/dev/null)" ] || mv "$folder" "$folder.$(date +%Y%m%dT%H%M%S)"
    mkdir -p "$folder" {usual}
    cp -a {usual}/. "$folder"
    echo "$folder {usual} none bind,x-systemd.requires-mounts-for=$folder 0 0" >>/etc/fstab
    mount {usual}
fi
