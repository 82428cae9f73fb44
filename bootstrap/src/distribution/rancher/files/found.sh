# Only a server of this cluster has a certificate from its CA. If one answers, this node has been
# rebuilt, and must join rather than found a second cluster.
cd {staging}
found=yes
for peer in {peers}; do
    if curl -fs -o /dev/null --noproxy '*' --max-time 10 --cacert server-ca.crt "$peer/cacerts"; then
        cp join.yaml {config}
        echo "server: $peer" >> {config}
        found=no
        break
    fi
done
if [ $found = yes ]; then
    mkdir -p {tls}
    cp -p server-ca.* client-ca.* {tls}
fi
