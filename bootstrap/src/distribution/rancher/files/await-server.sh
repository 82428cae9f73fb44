# etcd admits one new member at a time, so wait until the previous server's API answers, even if
# only to refuse us. If it never does, it may be gone for good, and joining is worth a try.
timeout 1800 sh -c 'until curl -ks -o /dev/null --noproxy "*" --max-time 10 -w "%{{http_code}}" \
    https://{authority}/readyz | grep -qE "200|401|403"; do sleep 2; done' || true
