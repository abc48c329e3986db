"""The items in a calibration folder."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tightrope.nodes.listing import files_in
from tightrope.nodes.registry import input_kind
from tightrope.runtime.models.digests import digest_files
from tightrope.runtime.preparing.precision.spool import MOST_SAMPLES, spread
from tightrope.schemas.errors import InputError, PipelineError
from tightrope.schemas.spec import InputSpec


@dataclass(frozen=True, slots=True)
class Calibration:
    """The files that were picked from a calibration folder."""

    inputs: Mapping[str, InputSpec]
    files: Mapping[str, list[Path]]  # By input, with one for each item.

    def digest(self) -> str:
        """Give a digest of the files' contents."""
        return digest_files("the calibration files", [path for paths in self.files.values() for path in paths])

    def items(self) -> dict[str, dict[str, Any]]:
        """Give each item as a pipeline takes it, by the path of its first file."""
        return {
            str(paths[0]): {
                name: _argument(self.inputs[name], path) for name, path in zip(self.files, paths, strict=True)
            }
            for paths in zip(*self.files.values(), strict=True)
        }


def _argument(spec: InputSpec, path: Path) -> Any:
    try:
        return input_kind(spec).from_argument(str(path))
    except InputError as error:  # Here it is the pipeline that cannot be set up.
        raise PipelineError(str(error)) from None


def _files_for(folder: Path, spec: InputSpec) -> list[str]:
    kind, found = input_kind(spec), []
    for name, error in files_in(str(folder), kind.has_suffix, None):
        if error or not os.access(name, os.R_OK):
            raise PipelineError(error or f"cannot read the calibration file {name}")
        found.append(name)
    if not found:
        raise PipelineError(f"the calibration folder {folder} holds no {kind.describe_files()}")
    return found


def calibration_in(given: str | os.PathLike[str], inputs: Mapping[str, InputSpec]) -> Calibration:
    """Pick the files in a calibration folder.

    With several inputs, each has a folder of its own inside, and files are paired in the order of their names.
    """
    root = Path(os.path.expanduser(given))  # noqa: PTH111 (pathlib raises where there is no home folder)
    if not os.fspath(given) or not os.path.isdir(root):  # noqa: PTH112 (pathlib raises for a name that is too long)
        raise PipelineError(f"calibration needs a folder of typical inputs, and {os.fspath(given)!r} is not a folder")
    folders = {name: root / name if len(inputs) > 1 else root for name in inputs}
    if not all(folder.is_dir() for folder in folders.values()):
        raise PipelineError(f"the calibration folder {root} needs a folder for each input: {', '.join(inputs)}")
    files = {name: _files_for(folder, inputs[name]) for name, folder in folders.items()}
    if len(set(map(len, files.values()))) > 1:
        counts = ", ".join(f"{name} has {len(paths)}" for name, paths in files.items())
        raise PipelineError(f"the folders in {root} need the same number of files, but {counts}")
    return Calibration(inputs, {name: list(map(Path, spread(paths, MOST_SAMPLES))) for name, paths in files.items()})
