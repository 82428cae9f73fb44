bundled=$(mktemp -d) packages=()
tar -xf "${bundle}" -C "$bundled" packages 2>/dev/null || true
for package in {packages}; do
    packages+=("$(find "$bundled" -name "$package.deb" -o -name "$package.rpm" | grep . || echo "$package")")
done
{installer} "${{packages[@]}}" || exit
rm -r "$bundled"
