"""Refusing the variants of a family that its builder would get wrong."""

from __future__ import annotations

from tightrope.runtime.models.builders.checkpoint import Config


class Unsupported(Exception):
    """config.json asks for something that no builder makes. The text names it."""


def require(config: Config, **implemented: object) -> None:
    """Raise Unsupported unless each setting in config.json is absent or has the value given here."""
    for key, value in implemented.items():
        if config.get(key) not in (None, value):
            raise Unsupported(f"{key} = {config[key]!r}")
