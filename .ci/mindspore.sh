# Sourced by .ci/run, from the repository's root. MindSpore Lite's wheel for x86-64 needs Python 3.7,
# so the tests drive it through a worker under this interpreter.
export TIGHTROPE_TEST_MINDSPORE_PYTHON="$PWD/.tools/mindspore/bin/python"
if [ ! -e .tools/mindspore/complete ]; then
    rm -rf .tools/mindspore
    micromamba create --yes --quiet --prefix "$PWD/.tools/mindspore" --channel conda-forge python=3.7 pip &&
        "$TIGHTROPE_TEST_MINDSPORE_PYTHON" -m pip install --quiet mindspore-lite==2.0.0 numpy==1.21.6 &&
        touch .tools/mindspore/complete
fi
