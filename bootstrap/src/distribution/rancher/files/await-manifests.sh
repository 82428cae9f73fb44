# A server looks at its manifests every 15 seconds. Until then, the cluster is healthy with the old ones.
for path in {manifests}/nodekiln-*.yaml; do
    [ -e "$path" ] || continue
    name=$(basename "$path" .yaml) tries=0
    until {kubectl} -n kube-system get addon "$name" -o yaml | grep -F "$(sha256sum <"$path" | cut -c -64)"; do
        if [ $((tries += 1)) = 120 ]; then
            {kubectl} -n kube-system get events --field-selector "involvedObject.name=$name,type=Warning" --no-headers | tail -n 1
            exit 1
        fi
        sleep 1
    done
    # The Helm controller then replaces a changed chart's Job.
    [ $tries = 0 ] || sleep 3
done
