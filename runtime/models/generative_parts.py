"""Writes a generative model to the cache: its encoder, cross-attention and decoder. Only children import this."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from onnx import GraphProto, ModelProto, TensorProto

from tightrope.runtime import cache
from tightrope.runtime.models.digests import Watch
from tightrope.runtime.models.generative import KIND, LAYOUT_FILE, Written, file_of
from tightrope.runtime.models.generative_files import Found, Place, open_place
from tightrope.runtime.onnx import decoders
from tightrope.runtime.onnx.skeleton import Skeleton, append_weight, is_external, offset_of, tensors_in_model
from tightrope.schemas.dtypes import FROM_ONNX
from tightrope.schemas.errors import PipelineError
from tightrope.schemas.facts import ModelFile
from tightrope.schemas.generative import (
    CROSS,
    DECODER,
    ENCODER,
    LOGITS,
    TOKENS,
    TURN_INPUTS,
    DecoderLayout,
    EmbeddingTable,
    source_of,
)

# Older models have these in config.json, and no generation config.
_GENERATION_KEYS = (
    "bos_token_id",
    "eos_token_id",
    "decoder_start_token_id",
    "forced_bos_token_id",
    "forced_decoder_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
)
_CONTEXT_KEYS = ("context_length", "max_target_positions", "max_position_embeddings", "n_positions")
_EXPORT_ADVICE = "export it with its past, as `optimum-cli export onnx` does by default"


@dataclass(frozen=True, slots=True)
class _GraphInFile:
    """A graph, and the file that its weights are still in."""

    model: ModelProto
    file: ModelFile
    skeleton: Skeleton

    @classmethod
    def of(cls, file: ModelFile) -> _GraphInFile:
        skeleton = Skeleton(file)
        skeleton.weight_files()  # It refuses a file outside the model's folder.
        return cls(skeleton.model, file, skeleton)


def write_parts(reference: str, watch: Watch) -> Written:
    """Fetch, build or read the model, and make its cache entry."""
    with cache.scratch_folder(KIND) as scratch:
        with watch.reading():
            place = open_place(reference, scratch)
            found = place.files()
            try:
                parts, layout = _write(found, _Configs(place), scratch)
            except (PipelineError, OSError) as error:
                raise PipelineError(f"{place.label}: {error}") from error
        (scratch / LAYOUT_FILE).write_text(json.dumps(asdict(layout)))
        key = cache.key_of(reference, place.root, *watch.stamps.values())
        with cache.building(KIND, key, reference) as draft:
            if draft:
                for path in scratch.iterdir():
                    path.rename(draft / path.name)
        return Written(key, parts, layout, posixpath.join(place.root, place.beside("tokenizer.json") or "").rstrip("/"))


class _Configs:
    """A model's settings, from transformers' files or from onnxruntime-genai's."""

    def __init__(self, place: Place) -> None:
        genai = place.config("genai_config.json").get("model", {})
        self._model = place.config("config.json") | genai | genai.get("decoder", {})
        inherited = {key: self._model[key] for key in _GENERATION_KEYS if self._model.get(key) is not None}
        self.generation = place.config("generation_config.json") or inherited
        if self.generation.get("eos_token_id") is None and "eos_token_id" in inherited:
            self.generation["eos_token_id"] = inherited["eos_token_id"]

    def size(self, *keys: str) -> int | None:
        """Give the first of these settings that the model has."""
        return next((size for key in keys if isinstance(size := self._model.get(key), int) and size > 0), None)


def _write(found: Found, configs: _Configs, folder: Path) -> tuple[tuple[str, ...], DecoderLayout]:
    decoder, first = _GraphInFile.of(found.decoder), _GraphInFile.of(found.first) if found.first else None
    if branches := decoders.branches_of(decoder.model):
        first, decoder = (_GraphInFile(model, decoder.file, decoder.skeleton) for model in branches)
    graph = decoder.model.graph
    pairs = _checked_pairs(graph, configs)
    if branches or found.takes_one_token:  # It was exported for one token, and so may lack the causal mask.
        decoders.fix_axis(decoders.inputs_of(graph)[TOKENS], 1, 1)
    decoders.take_one_item(graph.input)
    table = decoders.take_out_embeddings(graph)
    decoders.keep_only(graph, [LOGITS, *pairs.values()])

    parts = {**_parts_before(graph, pairs, first, found.encoder), DECODER: decoder}
    for name, part in parts.items():
        tables = [table] if table and name == DECODER else []
        _gather_weights(part, [*tensors_in_model(part.model), *tables], folder, f"{name}.part.weights")
        (folder / file_of(name)).write_bytes(part.model.SerializeToString())
    for unused in {*folder.glob("*.onnx")} - {folder / file_of(name) for name in parts}:
        unused.unlink()

    logits = next(value for value in graph.output if value.name == LOGITS)
    vocabulary = sum(decoders.sizes_of(logits)[-1:]) or configs.size("vocab_size") or (table and table.dims[0])
    if not vocabulary:
        raise PipelineError("neither its logits nor a config.json says how many tokens it has")
    embeddings = None
    if table:
        rows, width = table.dims
        embeddings = EmbeddingTable(_location_of(table), offset_of(table), rows, width, FROM_ONNX[table.data_type])
    is_shared, context = decoders.shares_buffer(graph, pairs), configs.size(*_CONTEXT_KEYS)
    return tuple(parts), DecoderLayout(pairs, is_shared, vocabulary, context, embeddings, configs.generation)


def _checked_pairs(graph: GraphProto, configs: _Configs) -> dict[str, str]:
    """Pair the decoder's pasts with its presents, and fill in the sizes that only its config gives."""
    inputs = decoders.inputs_of(graph)
    if TOKENS not in inputs or LOGITS not in (value.name for value in graph.output):
        raise PipelineError(f"`generate` needs a decoder with the input {TOKENS!r} and the output {LOGITS!r}")
    pairs = decoders.cache_pairs(graph)
    if not pairs:
        raise PipelineError(f"its decoder takes no `past_key_values`; {_EXPORT_ADVICE}")
    for name in pairs:
        decoders.fix_axis(inputs[name], 1, configs.size("num_key_value_heads"))
        decoders.fix_axis(inputs[name], 3, configs.size("head_size", "head_dim"))
        sizes = decoders.sizes_of(inputs[name])
        if len(sizes) != 4 or not (sizes[1] and sizes[3]):
            raise PipelineError(f"its input {name!r} must be [batch, heads, tokens, size], with fixed heads and size")
    return pairs


def _parts_before(
    decoder: GraphProto, pairs: Mapping[str, str], first: _GraphInFile | None, encoder_file: ModelFile | None
) -> dict[str, _GraphInFile]:
    """Give the parts that make the decoder's other inputs, each cut down to the outputs that are read."""
    inputs = decoders.inputs_of(decoder)
    wanted = [name for name in inputs if name not in pairs and name not in TURN_INPUTS]
    if encoder_file is None:
        if wanted:
            raise PipelineError(f"its decoder takes {wanted[0]!r}, but there is no encoder_model.onnx to make that")
        return {}
    parts = {ENCODER: _GraphInFile.of(encoder_file)}
    encoder = parts[ENCODER].model.graph
    outputs: dict[str, Any] = {value.name: value for value in encoder.output}
    if first:
        of_first = {value.name: value for value in first.model.graph.output}
        made = {name: source for name in wanted if (source := source_of(name, of_first))}
        shapes = {source: decoders.sizes_of(inputs[name]) for name, source in made.items()}
        if shapes and all(len(sizes) == 4 and sizes[1] and sizes[3] for sizes in shapes.values()):
            cross = first.model.graph
            decoders.keep_only_cross_attention(cross, {name: (sizes[1], sizes[3]) for name, sizes in shapes.items()})
            decoders.take_one_item(cross.input)
            wanted = [*(name for name in wanted if name not in made), *decoders.inputs_of(cross)]
            parts[CROSS] = first
    sources = {name: source_of(name, outputs | decoders.inputs_of(encoder)) for name in wanted}
    if missing := [name for name, source in sources.items() if source is None]:
        raise PipelineError(f"its decoder takes {missing[0]!r}, which its encoder does not make; {_EXPORT_ADVICE}")
    decoders.keep_only(encoder, [name for name in outputs if name in sources.values()])
    decoders.take_one_item(encoder.input)
    return parts


def _gather_weights(part: _GraphInFile, tensors: Iterable[TensorProto], folder: Path, name: str) -> None:
    """Copy the weights into a file in `folder`, but for those that are in a file of their own there already."""
    own_files = {Path(file) for file in part.skeleton.weight_files()} if part.file.weights_folder == folder else set()
    copies: dict[tuple[str, int], TensorProto] = {}  # By where they came from, since a table may be listed twice.
    with (folder / name).open("wb") as file:
        for tensor in filter(is_external, tensors):
            origin = _location_of(tensor), offset_of(tensor)
            if origin in copies and copies[origin].dims == tensor.dims:
                del tensor.external_data[:]
                tensor.external_data.extend(copies[origin].external_data)
            elif folder / origin[0] not in own_files:
                append_weight(tensor, file, name, part.skeleton.read(tensor))
                copies[origin] = tensor


def _location_of(tensor: TensorProto) -> str:
    return next(str(entry.value) for entry in tensor.external_data if entry.key == "location")
