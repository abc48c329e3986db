#!/usr/bin/env bash
# Runs every platform's script with the same word: `set-up` one after another, or `check` two at a time.
set -euo pipefail
cd "$(dirname "$0")"
[ "${1:?give set-up or check}" = check ] && at_once=2 || at_once=1

# The longest is first. Each one's output is printed whole, when it ends.
printf '%s\n' arm windows oldest avx2 cuda | xargs --max-procs="$at_once" -I NAME bash -c '
    output=$(./NAME.sh "$0" 2>&1) && status=0 || status=1
    printf "%s\n" "== NAME: $0 took $SECONDS s" "$output"
    exit $status' "$1"
