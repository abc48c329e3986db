import os

from hypothesis import settings

from support.cache import shared_cache

if "TIGHTROPE_CACHE" not in os.environ:
    os.environ["TIGHTROPE_CACHE"] = str(shared_cache())
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Hundreds of child processes would each compile every library.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
