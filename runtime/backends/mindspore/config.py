"""Writes MindSpore Lite's config file, from a model's `shapes` and `options`. Keep to Python 3.7."""

from __future__ import annotations

import configparser
import itertools
from collections.abc import Sequence
from pathlib import Path

from tightrope.runtime.backends.worker.driver import DriverError, Spec

_MOST_GEARS = 100  # ATC's limit.


def write_config(spec: Spec, target: str, folder: str) -> str:
    """Give the file's path, or "" if it would be empty. Every release reads a file; only newer ones take a dict."""
    config = configparser.RawConfigParser(delimiters=("=",), strict=False)
    config.optionxform = str  # type: ignore[assignment,method-assign]
    config.read_dict(_shape_sections(spec, target))
    if "weight_path" in spec.options:
        config.read_dict({"model_file": {"mindir_path": spec.options["weight_path"]}})
    if "config_file" in spec.options:
        try:
            config.read(spec.options["config_file"], encoding="utf-8-sig")
        except (configparser.Error, UnicodeDecodeError) as error:
            raise DriverError(f"cannot read the config file {spec.options['config_file']}: {error}") from None
    config.read_dict(spec.options.get("config", {}))
    if not config.sections():
        return ""
    path = Path(folder, "config.ini")
    with path.open("w", encoding="utf-8") as stream:
        config.write(stream, space_around_delimiters=False)
    return str(path)


def _listed(values: Sequence[object]) -> str:
    return f"[{','.join(map(str, values))}]"


def _shape_sections(spec: Spec, target: str) -> dict[str, dict[str, str]]:
    free = {name: [sizes for sizes in axes if len(sizes) > 1] for name, axes in spec.shapes.items()}
    free = {name: axes for name, axes in free.items() if axes}
    if target == "cpu" or not free:
        return {}
    shapes = ";".join(
        f"{name}:{_listed([sizes[0] if len(sizes) == 1 else -1 for sizes in axes])}"
        for name, axes in spec.shapes.items()
    )
    if target == "gpu":
        ranges = ";".join(_listed([f"{sizes[0]}~{sizes[-1]}" for sizes in axes]) for axes in free.values())
        optimal = ";".join(_listed(_optimal(spec, name)) for name in free)
        return {"gpu_context": {"input_shape": shapes, "dynamic_dims": ranges, "opt_dims": optimal}}
    axes = next(iter(free.values()))
    gears = list(itertools.islice(itertools.product(*axes), _MOST_GEARS + 1))
    if len(gears) > _MOST_GEARS or any(other != axes for other in free.values()):
        raise DriverError(f"on Ascend, `shapes` must give all dynamic inputs the same gears, {_MOST_GEARS} at most")
    return {"ascend_context": {"input_shape": shapes, "dynamic_dims": ",".join(map(_listed, gears))}}


def _optimal(spec: Spec, name: str) -> list[int]:
    """Give the sizes to tune for, along the axes that vary. By default they are the largest."""
    axes = spec.shapes[name]
    shape = spec.options.get("optimal_dims", {}).get(name) or [sizes[-1] for sizes in axes]
    if len(shape) != len(axes) or any(size not in axes[axis] for axis, size in enumerate(shape)):
        raise DriverError(f"`optimal_dims` gives {name!r} as {shape}, which its `shapes` does not allow")
    return [size for axis, size in enumerate(shape) if len(axes[axis]) > 1]
