name: Prepare the host
description: Allows user namespaces and KVM, installs QEMU, and logs in to the registry if there is one.
inputs:
  username:
    description: For the registry in $REPOSITORY
  password:
    description: For the registry in $REPOSITORY
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
        sudo chmod 666 /dev/kvm
        sudo apt-get update -q
        sudo apt-get install -qy qemu-system-x86 qemu-utils uidmap
    - if: env.REPOSITORY
      uses: oras-project/setup-oras@v1
    - if: env.REPOSITORY
      shell: bash
      env:
        USERNAME: ${{ inputs.username }}
        PASSWORD: ${{ inputs.password }}
      run: oras login --username "$USERNAME" --password-stdin "${REPOSITORY%%/*}" <<<"$PASSWORD"
