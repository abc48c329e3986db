"""Refusing the variants of a family that its builder would get wrong."""

from __future__ import annotations

from tightrope.runtime.models.builders.checkpoint import Config


class Unsupported(Exception):
    """Names what config.json asks for that no builder makes."""


def require(config: Config, **implemented: object) -> None:
    """Each setting must have the value given here, which is also its default."""
    for key, value in implemented.items():
        if config.get(key) not in (None, value):
            raise Unsupported(f"{key} = {config[key]!r}")
