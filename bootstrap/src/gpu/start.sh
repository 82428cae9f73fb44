#!/bin/sh
# `present` succeeds if this machine has an NVIDIA GPU. `start` readies it for containers.
set -eu

case $1 in
present)
    for device in /sys/bus/pci/devices/*; do
        read -r vendor <"$device/vendor"
        read -r class <"$device/class"
        case $vendor:$class in 0x10de:0x03*) exit 0 ;; esac
    done
    exit 1
    ;;
start)
    modprobe --all nvidia nvidia-uvm
    # This makes the GPUs' device nodes, and the next those of CUDA.
    nvidia-smi --list-gpus
    ! command -v nvidia-modprobe >/dev/null || nvidia-modprobe --unified-memory -c 0
    # A CDI specification describes this machine's devices, so it cannot be baked.
    ! command -v nvidia-ctk >/dev/null || nvidia-ctk cdi generate --output /run/cdi/nvidia.yaml
    ;;
esac
