"""This process's real memory and the limits on it, from the module for the operating system that it runs on."""

import sys

from tightrope.runtime.system.linux import THREAD_HEAP_BYTES, libc

if sys.platform == "linux":
    from tightrope.runtime.system import linux as _system
else:
    from tightrope.runtime.system import portable as _system

LINUX = sys.platform == "linux"

map_large_blocks = _system.map_large_blocks
resident_bytes = _system.resident_bytes
status_bytes = _system.status_bytes
trim_heap = _system.trim_heap
usable_bytes = _system.usable_bytes
usable_cores = _system.usable_cores

__all__ = [
    "LINUX",
    "THREAD_HEAP_BYTES",
    "libc",
    "map_large_blocks",
    "resident_bytes",
    "status_bytes",
    "trim_heap",
    "usable_bytes",
    "usable_cores",
]
