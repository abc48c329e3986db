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
    """Describe each installed engine and its devices, or say why it is not available."""
    for engine in sorted(installed_engines()):
        try:
            # In a child, since a broken driver can end its process, and another package's adapter even on import.
            devices = call_in_child("asking for its devices", _devices_of, engine)
        except TightropeError as error:
            yield f"{engine}: not available: {' '.join(str(error).split())}"
            continue
        yield f"{engine}:{'' if devices else ' no devices'}"
        for device in devices:
            yield f"  {device.name:9} {'; '.join(_facts_of(device))}".rstrip()


def _facts_of(device: Device) -> Iterator[str]:
    if device.description:
        yield device.description
    if device.memory_bytes:
        yield format_size(device.memory_bytes)
    if device.shares_ram:
        yield "shares the host's memory"
    if device.is_software:
        yield "computes on the CPU, so `auto` never picks it"
