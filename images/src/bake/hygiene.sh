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
    # Prints a few of the lines of a large text file that hold a secret. It is read once, by every core,
    # in pieces that overlap: grep keeps a whole line in memory. Plain words are far quicker to find.
    excerpt() {
        head -c 32768 "$1" | grep -qI '' || return 0
        # shellcheck disable=SC2016
        seq 0 33554432 "$(stat -c %s "$1")" | xargs -P "$(nproc)" -n 1 sh -c '
            dd if="$1" iflag=skip_bytes,count_bytes skip="$4" count=33558528 bs=256K status=none |
                grep -aE "$2" | grep -aoE -m 8 "$3"' piece "$1" "$words" "$any"
    }
    # Takes a file's name, and its text as standard input.
    judge() {
        text=$(cat)
        holds() {
            printf '%s\n' "$text" | grep -aqE "$2" && echo "${1#./}" | report "$3"
        }
        holds "$1" "$password" 'a password'
        holds "$1" "$key" 'a private key'
        holds "$1" "$token" 'a token'
        [ -z "$mirrors" ] || holds "$1" "$mirrors" "the address of the build's mirror"
    }
    export LC_ALL=C
    more=$3
    password='^[ -]*(password|plain_text_passwd|hashed_passwd): *[^ #]'
    key='^ *-----BEGIN [A-Z ]*PRIVATE KEY'
    token='K10[0-9a-f]{64}::|^ *(agent-)?token: *[^ #]|(token|TOKEN).*\b[a-z0-9]{6}\.[a-z0-9]{16}\b'
    mirrors=$(sed 's/[][\\.*^$+?(){}|]/\\&/g' "$2" | paste -sd '|')
    any="$password|$key|$token${mirrors:+|$mirrors}"
    # Each of those holds one of these. grep skips fastest when they start with few, rare letters.
    words="word:|wd:|KEY|K10|KEN|ken${mirrors:+|$mirrors}"
    findings=$(
        set +e
        present etc/machine-id var/lib/dbus/machine-id | report 'a machine id'
        present etc/ssh/ssh_host_*_key | report 'an SSH host key'
        present var/lib/systemd/random-seed var/lib/systemd/credential.secret \
            var/lib/urandom/random-seed boot/efi/loader/random-seed | report 'a random seed'
        grep -slE '^[^:]+:([^:]*[^:!*][^:]*)?:' etc/shadow | report 'a password, or an empty one'
        find_files -size -17M -exec grep -lIE "$any" {} + | sort -u | while IFS= read -r path; do
            grep -aE "$any" "$path" | judge "$path"
        done
        find_files -size +16M -print | sort -u | while IFS= read -r path; do
            excerpt "$path" 2>/dev/null | judge "$path"
        done
        [ ! -s "$1" ] || grep -lswFf "$1" etc/hostname etc/hosts etc/mailname etc/machine-info |
            report "the build host's name"
        true
    )
    [ -n "$findings" ] || return 0
    echo "$findings"
    echo 'Remove these from the profile, and deliver them through cloud-init.'
    return 1
)
