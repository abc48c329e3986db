#!/usr/bin/env bash
# This environment's own Python under qemu, on a Haswell: it has AVX2, and neither AVX-512 nor VNNI.
source "$(dirname "$0")/common.sh"

set_up() {
    fetch_qemu
    # The features that are taken away are those that qemu would warn that it lacks.
    cat >"$work/python" <<END
#!/bin/sh
exec "$qemu/qemu-x86_64-static" -cpu Haswell-noTSX,-pcid,-x2apic,-tsc-deadline,-invpcid -U OPENBLAS_CORETYPE \\
    -E PYTHONPATH="$work/package:$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')" \\
    -0 "\$0" "$(realpath "$(command -v python)")" "\$@"
END
    chmod +x "$work/python"
}

main "$@"
