import json
import sys

import pytest

from support.memory import watch


@pytest.fixture(scope="session")
def run_cli():
    """Runs `tightrope run --json`, and gives its lines and its real peak."""

    def run(*arguments):
        done = watch([sys.executable, "-c", "from tightrope.cli import main; main()", "run", "--json", *arguments])
        assert done.status == 0, done.stderr + done.stdout
        return [json.loads(line) for line in done.stdout.splitlines()], done

    return run
