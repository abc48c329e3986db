#!/usr/bin/env bash
# Debian's Python for 64-bit Arm, as a Raspberry Pi has it, under qemu. The checks choose the core with QEMU_CPU.
source "$(dirname "$0")/common.sh"

set_up() {
    fetch_qemu
    local root=$work/root version core
    [ -e "$root/usr/bin/python3" ] || unpack_debian arm64 "$root" python3 libstdc++6
    version=$(readlink "$root/usr/bin/python3")
    install_dependencies "$work/site" aarch64-manylinux_2_36 "${version#python}"
    python -m compileall -qq "$root/usr/lib/$version" || true
    mkdir -p "$root/usr/lib/python3/dist-packages" "$root/proc"
    printf '%s\n' "$work/site" "$work/package" >"$root/usr/lib/python3/dist-packages/tightrope.pth"

    # qemu would show this machine's own cpuinfo, which onnxruntime for Arm cannot read. These lines are a Cortex-A76's.
    for core in $(seq "$(nproc --all)"); do
        printf '%s\t: %s\n' processor $((core - 1)) "CPU implementer" 0x41 "CPU architecture" 8 "CPU variant" 0x4 \
            "CPU part" 0xd0b "CPU revision" 1
        echo
    done >"$root/proc/cpuinfo"

    # With -0, Python takes this script for its executable, and starts its children through it.
    cat >"$work/python" <<END
#!/bin/sh
exec "$qemu/qemu-aarch64-static" -L "$root" -E PYTHONHOME="$root/usr" -0 "\$0" "$root/usr/bin/$version" "\$@"
END
    chmod +x "$work/python"
}

main "$@"
