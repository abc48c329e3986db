# Sourced by each platform's script, which defines `set_up` and then calls `main`.
# A script takes one word: `set-up` only fetches, `check` only checks, and with neither it does both.
# Words after `check` go to pytest.
set -euo pipefail
name=$(basename "$0" .sh)
cd "$(dirname "$0")/../.."
source .ci/debian.sh
work=$PWD/.tools/platforms/$name
mkdir -p "$work"
unset ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER # It is for the device tests, and makes onnxruntime print a warning.

# unpack_debian ARCHITECTURE FOLDER PACKAGE...
# Unpacks packages and their dependencies. Nothing is installed, so no handler for foreign programs is registered.
unpack_debian() {
    local state=$work/apt-$1 folder=$2 archive
    local settings=("APT::Architecture=$1" "APT::Architectures=$1" "APT::Sandbox::User=$(id -un)")
    settings+=("Dir::State=$state" "Dir::State::status=$state/status" "Dir::Cache=$state")
    local apt=(apt-get -qq "${settings[@]/#/--option=}")
    mkdir -p "$state/lists/partial" "$state/archives/partial" "$folder"
    touch "$state/status"
    "${apt[@]}" update
    "${apt[@]}" install --yes --download-only --no-install-recommends "${@:3}"
    for archive in "$state"/archives/*.deb; do
        dpkg-deb --extract "$archive" "$folder"
    done
    rm -rf "$state"
}

# Sets `qemu` to the folder that holds the emulators.
fetch_qemu() {
    qemu=$PWD/.tools/platforms/qemu/usr/bin
    [ -x "$qemu/qemu-x86_64-static" ] ||
        unpack_debian "$(dpkg --print-architecture)" "$PWD/.tools/platforms/qemu" qemu-user-static
}

# install_dependencies FOLDER PLATFORM PYTHON_VERSION
# They are compiled here, since an emulator would take minutes over that. It helps if the two Pythons are of one version.
install_dependencies() {
    uv pip install --quiet --no-config --target "$1" --python-platform "$2" --python-version "$3" --only-binary :all: \
        --compile-bytecode --python "$(command -v python)" --requirements pyproject.toml
}

# install_alone FOLDER REQUIREMENT...
install_alone() {
    uv pip install --quiet --no-config --python "$(command -v python)" --no-deps --target "$@"
}

python_version() {
    python -c 'import sysconfig; print(sysconfig.get_python_version())'
}

# Copies Tightrope, as it is now, to where another interpreter imports it from.
copy_package() {
    rm -rf "$work/package"
    mkdir "$work/package"
    cp -rL "$(python -c 'import tightrope; print(*tightrope.__path__)')" "$work/package"
    python -m compileall -qq "$work/package"
}

main() {
    [ "${1:-}" = check ] || set_up
    [ "${1:-}" != set-up ] || return 0
    copy_package
    PLATFORM_FOLDER=$work pytest -q -rP --numprocesses=0 -p no:cacheprovider --basetemp="$work/tests" \
        ".ci/platforms/test_$name.py" "${@:2}"
    rm -rf "$work/tests"
}
