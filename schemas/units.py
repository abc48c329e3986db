"""Sizes in bytes, as people write them."""

from __future__ import annotations

import math
import re

KiB = 1 << 10
MiB = 1 << 20
GiB = 1 << 30

_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}
_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?)(b?)|b?)\s*", re.IGNORECASE)


def parse_size(size: str | int) -> int:
    """`192MiB`, `192Mi` and Docker's `192m` are powers of 1024; `192MB` is a power of 1000; a bare number is bytes."""
    match = _SIZE.fullmatch(str(size))
    if not match or float(match[1]) == 0:
        raise ValueError(f"{size!r} is not a size; write a positive number and a unit, such as 192MiB or 1.5GiB")
    number, prefix, binary, byte = match.groups()
    base = 1000 if byte and not binary else 1024
    return int(float(number) * base ** _POWERS.get((prefix or "").lower(), 0))


def format_size(nbytes: int) -> str:
    """Write a size for people. It rounds up, so that a budget in a message works when it is pasted back."""
    if nbytes >= 10 * GiB:
        return f"{math.ceil(nbytes / GiB)}GiB"
    if nbytes >= 10 * MiB:
        return f"{math.ceil(nbytes / MiB)}MiB"
    if nbytes >= MiB:
        return f"{math.ceil(nbytes * 10 / MiB) / 10:g}MiB"
    return f"{math.ceil(nbytes / KiB)}KiB" if nbytes >= KiB else f"{nbytes}B"
