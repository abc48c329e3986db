"""Public test data, which lives beside the checkout and is never committed."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT.parent / "shared" / "data"

# CI sets the variable, so that missing data fails there and does not skip.
needs_data = pytest.mark.skipif(
    not DATA.is_dir() and not os.environ.get("TIGHTROPE_TEST_ALL"), reason=f"no public test data in {DATA}"
)
