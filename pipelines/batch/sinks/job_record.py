"""What lies beside a file of results, and the lock on it."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from tightrope.schemas.errors import TightropeError

START_AGAIN = "start again with --overwrite, or name another file"
_VERSION = 1
_SLACK_BYTES = 1 << 16


class JobRecord:
    """FILE.resume, which says what produced the lines of FILE."""

    def __init__(self, results: Path, fingerprint: str, settings: Mapping[str, Any]) -> None:
        self._results = results
        self._fields = {"version": _VERSION, "pipeline": fingerprint, "settings": settings}
        self.path = Path(f"{results}.resume")
        # These two belong to --update.
        self.stamps_path = Path(f"{results}.stamps")
        self.pending_path = Path(f"{results}.pending")

    def start(self) -> None:
        """Make this the record of a file that is empty."""
        self.stamps_path.unlink(missing_ok=True)
        self.pending_path.unlink(missing_ok=True)
        self.path.write_text(json.dumps(self._fields) + "\n", encoding="utf-8")

    def require_same(self, verb: str) -> None:
        """Raise unless the record on disk is this one. `verb` is what cannot be done then."""
        try:
            with self.path.open("rb") as file:
                # A longer file is not this job's record, whatever else it is.
                earlier = json.loads(file.read(len(json.dumps(self._fields)) + _SLACK_BYTES))
        except (FileNotFoundError, ValueError):
            earlier = None
        if not isinstance(earlier, dict):
            reason = f"{self.path}, which says what wrote it, is missing or damaged"
        elif earlier.get("version") != _VERSION:
            reason = "another version of Tightrope wrote it"
        elif earlier.get("pipeline") != self._fields["pipeline"]:
            reason = "the pipeline, or a model or file that it uses, has changed"
        elif earlier.get("settings") != self._fields["settings"]:
            reason = f"it was written with other options, {json.dumps(earlier.get('settings'))}"
        else:
            return
        raise TightropeError(f"cannot {verb} {self._results}: {reason}; {START_AGAIN}")


def lock(file: BinaryIO, path: Path) -> None:
    """Lock the file itself, so that the lock holds under any name and ends with the process, however that ends."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TightropeError(f"another run is writing {path}") from None
        except OSError:
            return  # Some network file systems have no locks.
        if not os.path.samestat(os.fstat(file.fileno()), path.stat()):  # An update has just put a new file there.
            raise TightropeError(f"another run is writing {path}")
