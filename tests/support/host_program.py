"""Runs a script that uses Tightrope as a library, in a process of its own, with its real memory watched."""

import json
import sys

from support.memory import watch

PRELUDE = """
import json, sys, numpy as np
from tightrope import BudgetError, Busy, Pipeline, Runtime
def status(name):
    return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith(name))
before = status("VmRSS")
"""


def in_a_host_program(script):
    """Give what the script prints, as JSON. It can read `before`, which is the memory before any pipeline."""
    return watched_host_program(script)[0]


def watched_host_program(script):
    done = watch([sys.executable, "-c", PRELUDE + script])
    assert done.status == 0, done.stderr
    return json.loads(done.stdout), done
