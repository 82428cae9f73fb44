if grep -rlsE --include '*.tmpl' '/data/[0-9a-f]{{64}}' {templates}; then
    echo "that template names this release's data folder, which the upgrade replaces: extend the base template instead"
    exit 1
fi
