# Given: the array $units, $node, $running (a folder of running containers) and $seconds. Prints the recent
# crashes of those units and of the node's static pods: a line that starts with $mark, and the last lines.
systemctl show --property Id,ActiveState,NRestarts "${units[@]}" | {
    declare -A unit
    while IFS='=' read -r key value; do
        [ -z "$key" ] || unit[$key]=$value
        [ ${#unit[@]} = 3 ] || continue
        # A restart by hand sets the count back to zero. The message id is that of "Failed with result".
        if [ "${unit[ActiveState]}" != active ] && [ "${unit[NRestarts]}" -ge 2 ]; then
            for run in $(journalctl --quiet --since -5min --lines 3 --output cat --output-fields INVOCATION_ID \
                "UNIT=${unit[Id]}" MESSAGE_ID=d9b373ed55a64feb8242e02dbe79a49c); do
                echo "$mark service ${unit[Id]} $run"
                journalctl --quiet --lines 10 --output cat "_SYSTEMD_INVOCATION_ID=$run"
            done
        fi
        unit=()
    done
}

# Each link is named POD_NAMESPACE_CONTAINER-ID.log, and leads to RESTARTS.log.
shopt -s nullglob
for link in /var/log/containers/*-"$node"_kube-system_*.log; do
    name=${link##*/} && name=${name%.log}
    [ ! -e "$running/${name##*-}" ] || continue
    log=$(readlink -e "$link") || continue
    [ -n "$(find "$log" -newermt "$seconds seconds ago")" ] || continue
    echo "$mark pod ${name%%_*} $(basename "$log" .log)"
    tail -n 10 "$log" | cut -d ' ' -f 4-
done
