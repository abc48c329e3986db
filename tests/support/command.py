"""The installed command, with its real memory watched."""

import json
import os
import re
import sys
from pathlib import Path

from support.memory import MiB, watch

TIGHTROPE = Path(sys.executable).with_name("tightrope")


def tightrope(*arguments, cache=None, **options):
    return watch(
        [TIGHTROPE, *arguments], env=os.environ | ({"TIGHTROPE_CACHE": str(cache)} if cache else {}), **options
    )


def lines_of(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def named_budget(message):
    """In bytes, the last size in a refusal."""
    return int(re.findall(r"(?:works is|budget of) (\d+)MiB", message)[-1]) * MiB


def written(spec, path):
    path.write_text(json.dumps(spec, default=str))
    return path
