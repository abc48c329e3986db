"""A first pipeline for a model. What the model and its files do not say is guessed, and marked so."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from tightrope.authoring import images, texts
from tightrope.authoring.draft import Draft, DraftEntry
from tightrope.authoring.image_port import find_image_port
from tightrope.schemas.errors import PipelineError
from tightrope.schemas.facts import Source
from tightrope.schemas.spec import ModelSpec

_MODEL = "net"
_ARGUMENTS = {"image": "PHOTO", "text": "TEXT", "tensor": "FILE.npy"}


def starter(spec: ModelSpec, source: Source, folder: Path | None = None) -> Draft:
    """Write a pipeline for a model whose `spec` names no relative path. Paths below `folder` are written relative."""
    model, signature, draft = spec.path or "", source.signature, Draft()
    if len(signature.entries) > 1 and not source.file.entry:
        raise PipelineError(f"{model} packs several models; choose one with --entry: {', '.join(signature.entries)}")
    settings: dict[str, Any] = spec.model_dump(exclude_defaults=True)
    wiring: dict[str, str] = {}  # What each of the model's inputs reads.
    after_model: list[DraftEntry] = []
    if image := find_image_port(signature):
        draft.inputs.append(DraftEntry("photo", "image"))
        draft.nodes, after_model = images.around_model(model, source, image)
        wiring[image.name] = "pixels"
        if image.batch and image.batch > 1:
            settings["batch"] = image.batch
    elif tokenizer := texts.find_tokenizer(model, signature):
        names, tokens, after_model = texts.around_model(model, source, tokenizer)
        draft.inputs += [DraftEntry(name, "text") for name in names]
        draft.nodes.append(tokens)
        wiring = {name: f"tokens.{name}" for name in signature.inputs if name in texts.TOKEN_INPUTS}
    taken = {"raw", *(entry.name for entry in (*draft.inputs, *draft.nodes, *after_model))}
    for port, kind in signature.inputs.items():
        if port not in wiring:
            wiring[port] = _free_name(port, {*taken, *wiring.values()})
            draft.inputs.append(DraftEntry(wiring[port], "tensor", f"A .npy file, or an array from Python: {kind}"))
    if not draft.inputs:
        draft.inputs.append(DraftEntry("text", "text", "The model takes nothing, so it runs once for each of these."))

    gives = "; ".join(f"{name}: {kind}" for name, kind in signature.outputs.items())
    reads = next(iter(wiring.values())) if len(wiring) == 1 else wiring
    infer = DraftEntry("raw", {"op": "infer", "model": _MODEL, "in": reads}, f"It gives {gives}")
    draft.models = [_relative(DraftEntry(_MODEL, settings), folder)]
    draft.nodes = [_relative(node, folder) for node in (*draft.nodes, infer, *after_model)]
    draft.heading = _heading(draft)
    return draft


def _heading(draft: Draft) -> list[str]:
    first, *others = draft.inputs
    words = ["tightrope run THIS_FILE", _ARGUMENTS[first.value]]
    words += [f"--input {other.name}={'TEXT' if other.value == 'text' else f'{other.name}.npy'}" for other in others]
    if draft.nodes[-1].value["op"] in ("to_image", "to_mask"):
        words.append("--save FOLDER")
    heading = [f"To run it: {' '.join(words)}"]
    if draft.has_guesses:
        heading.append("Check each GUESS against how the model was trained: a wrong one gives wrong answers.")
    return heading


def _free_name(tensor: str, taken: set[str]) -> str:
    """Turn a tensor's name into a valid input name that is not taken."""
    name = re.sub(r"\W+", "_", tensor, flags=re.ASCII).strip("_")
    if not name[:1].isalpha() or name.lower() in ("true", "false", "null"):
        name = f"input_{name}"
    while name in taken:
        name += "_in"
    return name


def _relative(entry: DraftEntry, folder: Path | None) -> DraftEntry:
    """Write the paths in an entry relative to `folder`, where they lie below it."""
    value = dict(entry.value)
    for key in value.keys() & {"path", "labels", "file"}:
        if folder and isinstance(value[key], str) and Path(value[key]).is_relative_to(folder):
            relative = Path(value[key]).relative_to(folder).as_posix()
            value[key] = f"./{relative}" if relative.startswith("~") else relative
    return replace(entry, value=value["path"] if value.keys() == {"path"} else value)
