"""What this installation can run on, and what is wrong with it."""

from __future__ import annotations

import os
import platform
import re
import shutil
from collections.abc import Iterator
from importlib import metadata

from tightrope.runtime.backends.base import Device
from tightrope.runtime.backends.registry import backend_class, installed_engines
from tightrope.runtime.memory.host import LINUX, usable_bytes, usable_cores
from tightrope.runtime.models import cache
from tightrope.runtime.models.child import call_in_child
from tightrope.schemas.errors import TightropeError
from tightrope.schemas.units import format_size

# The wheels of each family unpack into one folder, so the last one installed overwrites parts of the others.
_RIVALS = {
    "onnxruntime": re.compile(
        r"onnxruntime(-(gpu|directml|openvino|cann|rocm|migraphx|silicon|webgpu|vitisai|azure|training(-cpu)?))?"
    ),
    "cv2": re.compile(r"opencv(-contrib)?-python(-headless)?"),
}
_SHOWN = re.compile(r"(onnx|opencv|openvino|mindspore).*|numpy|pillow(-heif)?|pydantic|tokenizers|huggingface-hub")


def examine() -> Iterator[str]:
    """Lines, each as soon as it is known."""
    versions = _versions()
    system = f"{platform.system()} {platform.machine()}"
    yield f"tightrope {versions.get('tightrope', '(not installed)')}, Python {platform.python_version()}, {system}"
    sections = {"engines": _engines(), "packages": _packages(versions), "limits": _limits(), "cache": _cache()}
    for heading, lines in sections.items():
        yield from ("", heading)
        try:
            yield from (f"  {line}" for line in lines)
        except OSError as error:
            yield f"  problem: {error}"


def _devices_of(engine: str) -> list[Device]:
    return backend_class(engine).devices()


def _engines() -> Iterator[str]:
    for engine in sorted(installed_engines()):
        try:
            # In a child, since a broken driver can take its process down.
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


def _versions() -> dict[str, str]:
    found: dict[str, str] = {}
    for distribution in metadata.distributions():
        try:
            found.setdefault(re.sub(r"[-_.]+", "-", distribution.name).lower(), distribution.version)
        except (TypeError, KeyError, ValueError, OSError):
            continue  # What is left of a broken install.
    return dict(sorted(found.items()))


def _packages(versions: dict[str, str]) -> Iterator[str]:
    yield from (f"{name} {version}" for name, version in versions.items() if _SHOWN.fullmatch(name))
    for module, family in _RIVALS.items():
        rivals = [name for name in versions if family.fullmatch(name)]
        if not rivals:
            yield f"note: no known wheel provides `{module}`"
        elif len(rivals) > 1:
            # The one that Tightrope asks for is the plainest, so another was installed for a reason.
            keep = next(name for name in rivals if name not in ("onnxruntime", "opencv-python-headless"))
            yield f"problem: {' and '.join(rivals)} clash, since each installs `{module}`. To keep {keep}:"
            yield f"  pip uninstall -y {' '.join(rivals)} && pip install {keep}"


def _limits() -> Iterator[str]:
    yield f"memory: {format_size(usable_bytes())} usable; with no budget stated, nine tenths of it"
    yield f"cores: {usable_cores()} usable of {os.cpu_count()}"
    if not LINUX:
        yield "note: budgets are planned here too, but have been measured only on Linux"


def _cache() -> Iterator[str]:
    root = cache.cache_root()
    yield f"{root} (TIGHTROPE_CACHE moves it)"
    existing = next(folder for folder in (root, *root.parents) if folder.exists())
    entries = cache.entries()
    held, free = sum(entry.nbytes for entry in entries), shutil.disk_usage(existing).free
    yield f"{format_size(held)} in {len(entries)} entries; {format_size(free)} free"
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        yield "problem: it cannot be written, so no new model can be prepared; set TIGHTROPE_CACHE to another folder"
