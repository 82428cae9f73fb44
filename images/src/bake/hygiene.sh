# Fails if $root holds an identity, a secret, or a trace of the machine that bakes it.
# $1 has the host's name, $2 a mirror's address on each line, and $3 more paths to search.
check_hygiene() (
    cd "$root"
    report() {
        while read -r path; do echo "hygiene: /$path holds $1"; done
    }
    present() {
        for path; do
            [ -L "$path" ] || [ ! -s "$path" ] || echo "$path"
        done
    }
    # Packages own /usr, and the distribution owns its container store.
    find_files() {
        # shellcheck disable=SC2010
        { ls -A | grep -vxE 'boot|dev|proc|sys|usr'; printf '%s\n' usr/local etc/containerd/* etc/dpkg/*; cat "$more"; } |
            while read -r path; do
                [ ! -e "$path" ] ||
                    find "./$path" -type d \( -name containerd -o -name dpkg \) -prune -o -type f "$@"
            done
    }
    # grep holds a whole line in memory, so a large file's lines are cut for it.
    search() {
        {
            find_files -size -17M -exec grep -lI "$@" {} +
            find_files -size +16M -print | while IFS= read -r path; do
                fold -b -w 1048576 "$path" 2>/dev/null | grep -lI --label "$path" "$@"
            done
        } | cut -c 3- | sort -u
    }
    more=$3
    findings=$(
        set +e
        present etc/machine-id var/lib/dbus/machine-id | report 'a machine id'
        present etc/ssh/ssh_host_*_key | report 'an SSH host key'
        present var/lib/systemd/random-seed var/lib/systemd/credential.secret \
            var/lib/urandom/random-seed boot/efi/loader/random-seed | report 'a random seed'
        grep -lE '^[^:]+:([^:]*[^:!*][^:]*)?:' etc/shadow | report 'a password, or an empty one'
        search -E '^[ -]*(password|plain_text_passwd|hashed_passwd): *[^ #]' | report 'a password'
        search -E '^ *-----BEGIN [A-Z ]*PRIVATE KEY' | report 'a private key'
        search -E 'K10[0-9a-f]{64}::|^ *(agent-)?token: *[^ #]|(token|TOKEN).*\b[a-z0-9]{6}\.[a-z0-9]{16}\b' |
            report 'a token'
        [ ! -s "$2" ] || search -Ff "$2" | report "the address of the build's mirror"
        [ ! -s "$1" ] || grep -lswFf "$1" etc/hostname etc/hosts etc/mailname etc/machine-info |
            report "the build host's name"
        true
    )
    [ -n "$findings" ] || return 0
    echo "$findings"
    echo 'Remove these from the profile, and deliver them through cloud-init.'
    return 1
)
