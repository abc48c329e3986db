"""Every engine's devices."""

from __future__ import annotations

from collections.abc import Iterator

from tightrope.runtime.backends.base import Device
from tightrope.runtime.backends.registry import backend_class, installed_engines
from tightrope.runtime.system.child import call_in_child
from tightrope.schemas.errors import TightropeError
from tightrope.schemas.units import format_size


def _devices_of(engine: str) -> list[Device]:
    return backend_class(engine).devices()


def device_lines() -> Iterator[str]:
    for engine in sorted(installed_engines()):
        try:
            # In a child, since a broken driver can end its process, and another package's adapter even on import.
            devices = call_in_child("asking for its devices", _devices_of, engine)
        except TightropeError as error:
            yield f"{engine}: not available: {' '.join(str(error).split())}"
            continue
        yield f"{engine}:{'' if devices else ' no devices'}"
        for device in devices:
            facts = (
                device.description,
                device.memory_bytes and format_size(device.memory_bytes),
                device.shares_ram and "shares the host's memory",
                device.is_software and "computes on the CPU, so `auto` never picks it",
            )
            yield f"  {device.name:9} {'; '.join(fact for fact in facts if fact)}".rstrip()
