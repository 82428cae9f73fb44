# Bakes the image and runs the scenarios on it. Set the variable NODEKILN_SOURCE to the address of
# nodekiln's git repository.
name: nodekiln

on: [push, pull_request]

permissions:
  contents: read

jobs:
  e2e:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - name: Prepare the host
        run: |
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          [ ! -e /dev/kvm ] || sudo chmod 666 /dev/kvm
          sudo apt-get update -q
          sudo apt-get install -qy debian-archive-keyring qemu-system-x86 qemu-utils uidmap
      - name: Install nodekiln
        env:
          NODEKILN_SOURCE: ${{ vars.NODEKILN_SOURCE }}
        run: cargo install --locked --git "${NODEKILN_SOURCE:?set this variable}" nodekiln
      - run: nodekiln validate node.toml cluster.toml scenarios/*.toml
      - run: nodekiln e2e --strict --out evidence --junit junit.xml
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: evidence
          path: evidence
