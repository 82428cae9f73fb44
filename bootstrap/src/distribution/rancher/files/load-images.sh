# The running release imports whatever appears in its folder, even half written. So the archives are
# extracted beside that folder, and then moved in.
rm -rf {staging}
mkdir {staging}
tar -xf "${bundle}" -C {staging} --touch --transform 's,.*/,,' --wildcards '{archives}/nodekiln-*'
for archive in {staging}/*; do zstd -dcf "$archive" | {ctr} -n k8s.io images import -; done
rm -f {prefix}*
mv {staging}/* {images}
rmdir {staging}
