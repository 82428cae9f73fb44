#!/bin/bash
# Comes before the real kubeadm on the PATH of a container node.
set -eu

# These checks look at the host's kernel and swap.
case "${1:-} ${2:-}" in
*' phase') ;;
'init '* | 'join '* | 'upgrade apply' | 'upgrade node') set -- "$@" --ignore-preflight-errors=SystemVerification,Swap ;;
esac

# kube-proxy may not size the kernel's table of connections. Of two --config flags, the last counts.
if [ "${1:-} ${2:-}" = 'init --config' ]; then
    config=/run/kubeadm-in-container.yaml
    conntrack='conntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}'
    (umask 077 && sed "/^kind: KubeProxyConfiguration/a $conntrack" "$3" >$config)
    set -- "$@" --config $config
fi
exec /usr/local/bin/kubeadm "$@"
