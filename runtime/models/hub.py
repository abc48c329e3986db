"""ONNX models from `hf://` references and from folders of safetensors. Only child processes import this."""

from __future__ import annotations

import posixpath
import shlex
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tightrope.runtime.models.builders.checkpoint import Checkpoint, Config, read_json
from tightrope.runtime.models.builders.families import choose_builder, write_onnx
from tightrope.runtime.models.builders.labels import read_labels
from tightrope.runtime.models.builders.settings import Unsupported
from tightrope.runtime.models.repository import Repository, open_reference
from tightrope.runtime.onnx.skeleton import Skeleton
from tightrope.schemas.errors import PipelineError
from tightrope.schemas.facts import ModelFile

_ONNX_FILES = ("model.onnx", "onnx/model.onnx")
_SAFETENSORS = "model.safetensors"


@dataclass(frozen=True, slots=True)
class HubModel:
    """A model that has been fetched or built.

    `path` is a real file, never a link, and lies in `weights_folder`. `commit` is empty for a local folder.
    """

    path: Path
    weights_folder: Path
    labels: tuple[str, ...]
    commit: str


def fetch_file(reference: str) -> Path:
    """Download the file that `hf://name[@revision]/file` names, and give its place in the hub's cache."""
    with _naming(reference):
        repository, file = open_reference(reference)
        if not file:
            raise PipelineError("name a file in the repository, as in hf://owner/repository/tokenizer.json")
        return repository.get(file)


def fetch_model(reference: str, folder: Path) -> HubModel:
    """Give the repository's own ONNX, or else build it from its safetensors. New files go into `folder`."""
    with _naming(reference):
        repository, file = open_reference(reference)
        if file and not file.endswith((".onnx", ".ort", ".safetensors")):
            raise PipelineError("the file must end in .onnx or .safetensors (or .ort); or name only the repository")
        file = file or next((usual for usual in _ONNX_FILES if repository.find(usual)), _SAFETENSORS)
        subfolder = posixpath.dirname(file)
        config_path = repository.find(posixpath.join(subfolder, "config.json"))
        if config_path is None and subfolder:
            config_path = repository.find("config.json")
        config = read_json(config_path) if config_path else {}
        if file.endswith((".onnx", ".ort")):
            path = _gather_onnx(repository, file, folder)
        elif config_path:
            with _advising_export(repository.name, _other_onnx(repository)):
                path = _build(config, file, repository.find, repository.missing, folder)
        else:
            raise repository.missing("model.onnx or config.json", _other_onnx(repository))
        return HubModel(path, path.parent, read_labels(config), repository.revision)


def build_local(source_folder: Path, folder: Path) -> HubModel:
    """Build ONNX into `folder` from the config.json and safetensors in `source_folder`."""

    def find(file: str) -> Path | None:
        return source_folder / file if (source_folder / file).is_file() else None

    with _naming(str(source_folder)), _advising_export(str(source_folder)):
        config = read_json(source_folder / "config.json")
        path = _build(config, _SAFETENSORS, find, lambda what: PipelineError(f"the folder has no {what}"), folder)
        return HubModel(path, folder, read_labels(config), "")


def _build(
    config: Config,
    weights: str,
    find: Callable[[str], Path | None],
    missing: Callable[[str], PipelineError],
    folder: Path,
) -> Path:
    builder = choose_builder(config)  # First, so that weights which cannot be used are not downloaded.
    if whole := find(weights):
        return write_onnx(builder, config, Checkpoint([whole]), folder)
    index = find(f"{weights}.index.json")
    if index is None:
        raise missing(f"{weights} (PyTorch's .bin and .pth files are not read)")
    shard_by_tensor = read_json(index).get("weight_map")
    if not isinstance(shard_by_tensor, dict):
        raise PipelineError(f"{index.name} has no weight_map")
    shards = []
    for name in sorted(set(map(str, shard_by_tensor.values()))):
        shard = find(_beside(weights, name))
        if shard is None:
            raise missing(name)
        shards.append(shard)
    return write_onnx(builder, config, Checkpoint(shards), folder)


def _other_onnx(repository: Repository) -> str:
    """Give the end of a message that suggests one of the repository's ONNX files, if it has any."""
    example = min((file for file in repository.listing or () if file.endswith(".onnx")), default=None)
    return f"; name one of its ONNX files, such as hf://{repository.name}/{example}" if example else ""


def _gather_onnx(repository: Repository, file: str, folder: Path) -> Path:
    """Download an ONNX file. If it has weight files, copy it and them into `folder`."""
    path = repository.get(file).resolve()
    weight_files = Skeleton(ModelFile(file, path, folder)).weight_files()
    if not weight_files:
        return path
    # The hub's cache keeps files under their hashes, behind links that engines refuse to follow for weights.
    for target in map(Path, weight_files):
        weights = repository.get(_beside(file, target.relative_to(folder).as_posix()))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(weights, target)
    return shutil.copyfile(path, folder / posixpath.basename(file))


def _beside(file: str, name: str) -> str:
    """Give the path in the repository of the file that `file` calls `name`."""
    if Path(name).anchor or ".." in Path(name).parts:
        raise PipelineError(f"{file} keeps weights in {name!r}, which is outside its folder")
    return posixpath.normpath(posixpath.join(posixpath.dirname(file), name))


@contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except (PipelineError, OSError) as error:
        raise PipelineError(f"{source}: {error}") from error


@contextmanager
def _advising_export(model: str, alternative: str = "") -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise PipelineError(
            f"cannot build ONNX for {error}{alternative}. To export it as exported/model.onnx:\n"
            f'  pip install "optimum[onnx]" && optimum-cli export onnx --model {shlex.quote(model)} exported'
        ) from error
