# Sourced by .ci/run, from the repository's root. Mesa's software Vulkan driver gives onnxruntime's WebGPU plugin a
# real device without a GPU. Debian 12's Mesa is too old for the plugin, so the driver comes from conda-forge.
install_debian libvulkan1
if [ ! -e .tools/lavapipe/complete ]; then
    rm -rf .tools/lavapipe
    micromamba create --yes --quiet --prefix "$PWD/.tools/lavapipe" --channel conda-forge mesa-lavapipe &&
        touch .tools/lavapipe/complete
fi
export VK_DRIVER_FILES="$PWD/.tools/lavapipe/share/vulkan/icd.d/lvp_icd.$(uname -m).json"
export ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1
if [ ! -w "${XDG_RUNTIME_DIR:-}" ]; then
    export XDG_RUNTIME_DIR="$PWD/.tools/lavapipe/run"
    mkdir -p -m 700 "$XDG_RUNTIME_DIR"
fi
