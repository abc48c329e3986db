"""From a file, a built-in's name or Python objects to a `Document`."""

from tightrope.loading.loader import load

__all__ = ["load"]
