#!/usr/bin/env bash
# The oldest onnxruntime that Tightrope accepts, in front of this environment's own.
source "$(dirname "$0")/common.sh"

set_up() {
    install_alone "$work/site" "onnxruntime==1.23.*"
}

export PYTHONPATH=$work/site:$work/package
main "$@"
