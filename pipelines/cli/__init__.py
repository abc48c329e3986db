"""The `tightrope` command. Importing it, or any of its commands, imports no engine, numpy or pydantic."""

from tightrope.cli.app import main

__all__ = ["main"]
