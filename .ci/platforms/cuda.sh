#!/usr/bin/env bash
# The real onnxruntime-gpu, over the stand-in for NVIDIA's libraries that is in cuda.c.
source "$(dirname "$0")/common.sh"

LIBRARIES=(libcudart.so.13 libcublas.so.13 libcublasLt.so.13 libcurand.so.10 libcuda.so.1 libnvidia-ml.so.1)

set_up() {
    install_debian gcc libc6-dev binutils
    install_alone "$work/site" onnxruntime-gpu==1.32.0
    install_alone "$work/headers" "nvidia-cuda-runtime==13.0.*" "nvidia-cuda-crt==13.0.*"

    # Each line is a symbol that the provider needs, and the library whose name is that symbol's version.
    nm --dynamic --undefined-only "$work/site/onnxruntime/capi/libonnxruntime_providers_cuda.so" |
        awk '$2 ~ /^(__)?cu/ { sub(/@/, " ", $2); print $2 }' >"$work/needed"
    awk '{ print "__attribute__((weak)) int " $1 "(void) { return 0; }" }' "$work/needed" >"$work/others.c"
    awk '$2 { names[$2] = names[$2] $1 "; " } END { for (version in names) print version " { " names[version] "};" }' \
        "$work/needed" >"$work/versions"

    # One library goes by all the names, so that they share its counters.
    mkdir -p "$work/lib"
    cc -shared -fPIC -I"$work/headers/nvidia/cu13/include" -Wl,--version-script="$work/versions" \
        -o "$work/lib/stand-in.so" .ci/platforms/cuda.c "$work/others.c"
    for library in "${LIBRARIES[@]}"; do
        ln -sf stand-in.so "$work/lib/$library"
    done
}

export PYTHONPATH=$work/site:$work/package LD_LIBRARY_PATH=$work/lib
main "$@"
