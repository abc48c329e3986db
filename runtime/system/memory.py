"""This process's real memory and the limits on it, from the module for the operating system that it runs on.

`status_bytes` takes Linux's names on every system: RssAnon for what is private, and VmHWM for the peak.
"""

import sys

from tightrope.runtime.system.linux import THREAD_HEAP_BYTES, libc

if sys.platform == "linux":
    from tightrope.runtime.system import linux as _system
elif sys.platform == "win32":
    from tightrope.runtime.system import windows as _system
elif sys.platform == "darwin":
    from tightrope.runtime.system import macos as _system
else:
    from tightrope.runtime.system import portable as _system

LINUX = sys.platform == "linux"
WINDOWS = sys.platform == "win32"

_CAVEATS = {
    "linux": "",
    "win32": "on Windows the budget is for the working set, is proven only under wine, and preparing may pass it",
    "darwin": "the budget is not proven on macOS; it is planned for the footprint, and preparing may pass it",
}
BUDGET_CAVEAT = _CAVEATS.get(sys.platform, "the budget is not proven on this system, and preparing may pass it")

map_large_blocks = _system.map_large_blocks
reset_peak = _system.reset_peak
resident_bytes = _system.resident_bytes
status_bytes = _system.status_bytes
trim_heap = _system.trim_heap
usable_bytes = _system.usable_bytes
usable_cores = _system.usable_cores

__all__ = [
    "BUDGET_CAVEAT",
    "LINUX",
    "THREAD_HEAP_BYTES",
    "WINDOWS",
    "libc",
    "major_faults",
    "map_large_blocks",
    "reset_peak",
    "resident_bytes",
    "status_bytes",
    "trim_heap",
    "usable_bytes",
    "usable_cores",
]


def major_faults() -> int:
    """Count the times that this process has waited for a page from storage. Windows does not tell, and gives 0."""
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt
