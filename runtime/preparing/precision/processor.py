"""What this processor means for quantising."""

import platform

from tightrope.runtime.backends.identity import cpu_identity


def sums_can_overflow() -> bool:
    """Say whether weights must have 7 bits. Without VNNI, x86 adds pairs of products in 16 bits."""
    return platform.machine().lower() in ("x86_64", "amd64") and not any("VNNI" in name for name in cpu_identity())
