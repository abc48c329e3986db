import os

from hypothesis import settings

from support.data import ROOT

# Shared by every test and kept between runs, so that each real model is prepared once.
os.environ.setdefault("TIGHTROPE_CACHE", str(ROOT / ".tools" / "test-cache"))
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Hundreds of child processes would each compile every library.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
