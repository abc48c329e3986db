"""What this installation can run on, and what is wrong with it."""

from __future__ import annotations

import os
import platform
import re
import shutil
from collections.abc import Iterator
from importlib import metadata

from tightrope.diagnostics.devices import device_lines
from tightrope.runtime import cache
from tightrope.runtime.system.memory import BUDGET_CAVEAT, usable_bytes, usable_cores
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
    """Give the doctor's report, each line as soon as it is known."""
    versions = _versions()
    system = f"{platform.system()} {platform.machine()}"
    yield f"tightrope {versions.get('tightrope', '(not installed)')}, Python {platform.python_version()}, {system}"
    sections = {"engines": device_lines(), "packages": _packages(versions), "limits": _limits(), "cache": _cache()}
    for heading, lines in sections.items():
        yield from ("", heading)
        try:
            yield from (f"  {line}" for line in lines)
        except OSError as error:
            yield f"  problem: {error}"


def _versions() -> dict[str, str]:
    found: dict[str, str] = {}
    for distribution in metadata.distributions():
        try:
            found.setdefault(re.sub(r"[-_.]+", "-", distribution.name).lower(), distribution.version)
        except (TypeError, KeyError, ValueError, OSError):
            continue  # What is left of a broken install.
    return dict(sorted(found.items()))


def _packages(versions: dict[str, str]) -> Iterator[str]:
    """List the packages that matter, and any that clash."""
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
    if BUDGET_CAVEAT:
        yield f"note: {BUDGET_CAVEAT}"


def _cache() -> Iterator[str]:
    root = cache.cache_root()
    yield f"{root} (TIGHTROPE_CACHE moves it)"
    existing = next(folder for folder in (root, *root.parents) if folder.exists())
    entries = cache.entries()
    held, free = sum(entry.nbytes for entry in entries), shutil.disk_usage(existing).free
    yield f"{format_size(held)} in {len(entries)} entries; {format_size(free)} free"
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        yield "problem: it cannot be written, so no new model can be prepared; set TIGHTROPE_CACHE to another folder"
