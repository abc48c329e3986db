"""Phonemes from the user's own espeak-ng. It is under the GPL, so it is run as a program and never linked."""

from __future__ import annotations

import re
import shutil
import subprocess
import unicodedata

from tightrope.schemas.errors import InputError
from tightrope.schemas.units import MiB

PROCESS_BYTES = 20 * MiB
_PROGRAM = "espeak-ng"
_TIMEOUT_SECONDS = 60
# espeak-ng leaves punctuation out, and a voice needs it to pause and to ask. So each clause is sent by itself.
_CLAUSE_END = re.compile(r"""([,;:!?]|\.(?=\W*$))["'\u2019\u201d)]*+(?:\s+|$)""")
# A control character would start a command to espeak-ng, and brackets phonemes of the text's own. Markdown is not read.
_NOT_SPOKEN = re.compile(r"[\x00-\x1f\x7f\[\]*`\ud800-\udfff]")
_LANGUAGE_SWITCH = re.compile(r"\([\w-]+\)")


def require_installed() -> None:
    """Raise ValueError, which says how to install espeak-ng, unless it is on the PATH."""
    if shutil.which(_PROGRAM) is None:
        raise ValueError(
            "needs the program espeak-ng, which is not on the PATH; install it with `sudo apt install espeak-ng`, "
            "`sudo dnf install espeak-ng` or `brew install espeak-ng`, or from github.com/espeak-ng/espeak-ng"
        )


def phonemes_of(text: str, voice: str) -> str:
    """Give a text in the phonetic alphabet, with its punctuation, and each accent as a character of its own."""
    parts = _CLAUSE_END.split(_NOT_SPOKEN.sub(" ", text))
    clauses = zip(parts[::2], [*parts[1::2], ""], strict=True)
    spoken = " ".join(_clause(words, voice) + mark for words, mark in clauses if words.strip())
    return unicodedata.normalize("NFD", spoken)


def _clause(words: str, voice: str) -> str:
    command = [_PROGRAM, "-q", "--ipa", "-b", "1", "-v", voice, "--stdin"]
    try:
        done = subprocess.run(command, input=f"{words}\n".encode(), capture_output=True, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"cannot run {_PROGRAM}: {error}") from None
    if done.returncode:
        complaint = " ".join(done.stderr.decode(errors="replace").split())
        raise InputError(f"{_PROGRAM} failed with the voice {voice!r}: {complaint or done.returncode}")
    return " ".join(_LANGUAGE_SWITCH.sub("", done.stdout.decode(errors="replace")).split())
