name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  scenarios:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3]
    steps:
      - uses: actions/checkout@v4
      - name: Allow user namespaces and KVM
        run: |
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          sudo chmod 666 /dev/kvm
          sudo apt-get update -q
          sudo apt-get install -qy qemu-system-x86 qemu-utils uidmap
      - name: Run this shard
        env:
          SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
        run: >-
          cargo xtask e2e deploy stopped-kubelet scale replace upgrade rebuild faults
          --shard "$SHARD" --strict --out evidence
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: evidence-${{ matrix.shard }}
          path: evidence
