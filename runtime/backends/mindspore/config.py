"""Writes MindSpore Lite's config file, from a model's `shapes` and `options`. Keep to Python 3.7."""

from __future__ import annotations

import configparser
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

from tightrope.runtime.backends.worker.driver import DriverError, Spec

_MOST_GEARS = 100  # ATC's limit.


def write_config(spec: Spec, target: str, folder: str, *, for_converter: bool = False) -> str:
    """Give the file's path, or "" if it would be empty. Every release reads a file; only newer ones take a dict."""
    config = configparser.RawConfigParser(delimiters=("=",), strict=False)
    config.optionxform = str  # type: ignore[assignment,method-assign]
    config.read_dict(_shape_sections(spec, target))
    if for_converter and target == "ascend" and spec.precision:
        # The model is compiled as it is converted, in fp16 unless this says otherwise. The context comes too late.
        config.read_dict({"ascend_context": {"precision_mode": spec.precision}})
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
    if target == "cpu" or not any(free.values()):
        return {}
    if target == "gpu":  # Each key needs an entry for every input, which is empty for one of a fixed shape.
        ranges = ";".join(_listed([f"{sizes[0]}~{sizes[-1]}" for sizes in axes]) for axes in free.values())
        optimal = ";".join(_listed(_optimal(spec, name)) for name in free)
        return {"gpu_context": {"input_shape": _shapes(spec, free), "dynamic_dims": ranges, "opt_dims": optimal}}
    free = {name: axes for name, axes in free.items() if axes}
    kinds = {_kind_of_gears(name, spec.shapes[name]) for name in free}
    axes = next(iter(free.values()))
    gears = list(itertools.islice(itertools.product(*axes), _MOST_GEARS + 1))
    if len(gears) > _MOST_GEARS or len(kinds) > 1 or any(other != axes for other in free.values()):
        raise DriverError(f"on Ascend, `shapes` must give all dynamic inputs the same gears, {_MOST_GEARS} at most")
    entries = [",".join(map(_listed, gears))] * len(free)
    return {"ascend_context": {"input_shape": _shapes(spec, free), "dynamic_dims": ";".join(entries)}}


def _shapes(spec: Spec, names: Iterable[str]) -> str:
    return ";".join(
        f"{name}:{_listed([sizes[0] if len(sizes) == 1 else -1 for sizes in spec.shapes[name]])}" for name in names
    )


def _kind_of_gears(name: str, axes: Sequence[Sequence[int]]) -> str:
    """Say whether an input varies in its batch or in its image's size, or raise DriverError if in anything else."""
    varying = [axis for axis, sizes in enumerate(axes) if len(sizes) > 1]
    if len(axes) == 4 and varying == [0]:
        return "batch"
    if len(axes) == 4 and len(varying) == 2 and 0 not in varying:
        return "size"
    raise DriverError(
        f"on Ascend, MindSpore Lite lets only an input with four axes vary, in its batch or in both height and width; "
        f"in `shapes`, give {name!r} one of those, or a fixed shape"
    )


def _optimal(spec: Spec, name: str) -> list[int]:
    """Give the sizes to tune for, along the axes that vary. By default they are the largest."""
    axes = spec.shapes[name]
    shape = spec.options.get("optimal_dims", {}).get(name) or [sizes[-1] for sizes in axes]
    if len(shape) != len(axes) or any(size not in axes[axis] for axis, size in enumerate(shape)):
        raise DriverError(f"`optimal_dims` gives {name!r} as {shape}, which its `shapes` does not allow")
    return [size for axis, size in enumerate(shape) if len(axes[axis]) > 1]
