#!/usr/bin/env bash
# A quick part of the tests at both ends of what pyproject.toml claims: the lowest dependencies on the oldest Python,
# and the newest on the newest.
set -euo pipefail

tests_on() {
    local python=$PWD/.tools/python-$1 environment=$PWD/.tools/env-$1
    [ -x "$python/bin/python" ] || micromamba create --yes --quiet --prefix "$python" --channel conda-forge "python=$1"
    uv venv --quiet --no-config --clear --python "$python/bin/python" "$environment"
    uv pip install --quiet --no-config --python "$environment" --resolution "$2" --requirements pyproject.toml
    uv pip install --quiet --no-config --python "$environment" --editable . pytest hypothesis
    TIGHTROPE_TEST_ALL='' "$environment/bin/pytest" -q -o addopts=--import-mode=importlib \
        tests/core/test_{graphs,verifier}.py tests/test_loading.py tests/ops/test_image_{decode,geometry}.py \
        tests/memory/test_lending.py tests/core/test_headline.py::test_bad_files_fail_alone_and_by_name
}

tests_on 3.11 lowest-direct
tests_on 3.14 highest
