"""Chooses the precision of a model that generates, by the tokens that it gives on the real executor.

A small error in the scores says little about a decoder: one changed token, and the rest of the answer is another. So a
few items run as far as the model's tokens, first with the original and then with each int8 copy, until one agrees.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from tightrope.nodes.base import Contract, Op
from tightrope.nodes.generation.sampling import Request
from tightrope.runtime import cache
from tightrope.runtime.backends.identity import package_identity
from tightrope.runtime.backends.registry import DEFAULT_ENGINE
from tightrope.runtime.calibrating import installed
from tightrope.runtime.checking.generating import part_name
from tightrope.runtime.execution.executor import Executor
from tightrope.runtime.execution.task import Task
from tightrope.runtime.fingerprint import content_of
from tightrope.runtime.graph.plan import RuntimePlan
from tightrope.runtime.graph.steps import Call, Graph, Infer, Read, Repeat, Step, slots_used
from tightrope.runtime.graph.walk import in_every_block, walk
from tightrope.runtime.memo import Memo
from tightrope.runtime.planning.copies import add_copies
from tightrope.runtime.planning.schedule import schedule
from tightrope.runtime.preparing.precision import tokens
from tightrope.runtime.preparing.precision.calibration_folder import Calibration
from tightrope.runtime.preparing.precision.spool import spread
from tightrope.runtime.preparing.precision.stage import PrecisionRequest
from tightrope.runtime.preparing.precision.tokens import TokenAgreement
from tightrope.runtime.preparing.precision.trials import layer_kinds
from tightrope.runtime.preparing.precision.variants import Variant, as_variant
from tightrope.schemas.document import Document
from tightrope.schemas.errors import BudgetError, PipelineError
from tightrope.schemas.generative import CROSS, DECODER, ENCODER
from tightrope.schemas.types import UNKNOWN, Type

# It places a graph, has the function given make that ready to prepare, and plans it beside the loaded pipelines.
Planner = Callable[[Graph, Callable[[Graph], Graph]], RuntimePlan]

_MOST_ITEMS = 8
_OWN_INPUTS = "give --calibrate FOLDER, with a few typical inputs"


def judged_variants(
    request: PrecisionRequest, calibration: Calibration | None, document: Document, executor: Executor, plan: Planner
) -> dict[str, Variant]:
    """Give a variant for each part of the generative models that ask for `int8` or `fastest`."""
    decoders = (step.model for step in walk(request.graph.steps) if isinstance(step, Infer) and step.cache)
    variants: dict[str, Variant] = {}
    for model in dict.fromkeys(decoders):
        is_asked = request.wanted.get(model) in ("int8", "fastest")
        if is_asked and request.graph.models[model].source.engine == DEFAULT_ENGINE:
            variants |= _Judge(request, model, calibration, document, executor, plan).choose()
    return variants


class _Judge:
    def __init__(
        self,
        request: PrecisionRequest,
        model: str,
        calibration: Calibration | None,
        document: Document,
        executor: Executor,
        plan: Planner,
    ) -> None:
        self._request = request
        self._graph = request.graph
        self._model = model
        self._calibration = calibration
        self._document = document
        self._executor = executor
        self._plan = plan
        parts = (part_name(model, part) for part in (ENCODER, CROSS, DECODER))
        self._parts = {part: self._graph.models[part] for part in parts if part in request.wanted}

    def choose(self) -> dict[str, Variant]:
        """Give the first copy that keeps the tokens. If there is none, `fastest` gets the original."""
        with self._executor.hosting_children():
            if layer_kinds(self._parts[self._model]).is_quantised:
                return dict.fromkeys(self._parts, Variant(DEFAULT_ENGINE, "int8", notes=("it is quantised already",)))
        is_required = self._request.wanted[self._model] == "int8"
        try:
            return self._first_that_agrees(tokens.BLOCKS if is_required else tokens.BLOCKS[:1])
        except PipelineError as error:
            if is_required:
                raise PipelineError(f"model {self._model!r} cannot run in int8: {error}") from None
            note = f"fastest fell back to the original: {error}"
            return dict.fromkeys(self._parts, Variant(DEFAULT_ENGINE, "original", notes=(note,)))

    def _first_that_agrees(self, blocks: Sequence[int | None]) -> dict[str, Variant]:
        evidence = f"{len(self._items)} {'calibration items' if self._calibration else 'built-in samples'}"
        findings = []
        for block in blocks:
            with self._executor.hosting_children():
                for use in self._parts.values():
                    tokens.make_copy(use, block)
            keys = {part: tokens.copy_key(use, block) for part, use in self._parts.items()}
            agreement = self._agreement(keys)
            findings.append(f"with {tokens.describe(block)}, {agreement}")
            if agreement.is_close:
                notes = (f"int8 {findings[-1]}, on {evidence}",)
                return {part: Variant(DEFAULT_ENGINE, "int8", key, notes) for part, key in keys.items()}
        raise PipelineError(f"its answers change, on {evidence} ({'; '.join(findings)}); use `original` for it")

    @cached_property
    def _items(self) -> list[dict[str, Any]]:
        if self._calibration:
            return spread(list(self._calibration.items().values()), _MOST_ITEMS)
        items = tokens.sample_items(self._graph.input_kinds)
        if items is None:
            raise PipelineError(f"its tokens must be compared with the original's; {_OWN_INPUTS}")
        return items

    def _agreement(self, keys: Mapping[str, str]) -> TokenAgreement:
        """Compare these copies with the original, unless the cache has the result. It holds for any budget."""
        files = self._calibration.digest() if self._calibration else None
        key = cache.key_of(keys, content_of(self._document, self._graph), files, package_identity(DEFAULT_ENGINE))
        memo = Memo("trials", key, self._parts[self._model].source.file.label, TokenAgreement)
        if agreement := memo.read():
            return agreement
        with self._executor.hosting_children():
            copies = {
                part: as_variant(self._graph, self._request.defaults, part, Variant(DEFAULT_ENGINE, "int8", copy))
                for part, copy in keys.items()
            }
        graph = replace(self._graph, models={**self._graph.models, **copies})
        answers = self._answers(graph)  # First, so that the copy is prepared before the engine takes its memory.
        return memo.keep(TokenAgreement.of(self._original_answers, answers))

    @cached_property
    def _original_answers(self) -> list[list[int]]:
        answers = self._answers(self._graph)
        if not any(answers):
            raise PipelineError(f"the original made no tokens, so there is nothing to compare with; {_OWN_INPUTS}")
        return answers

    def _answers(self, graph: Graph) -> list[list[int]]:
        """Give the greedy tokens that the model makes for each item. One that fails has none."""
        answers: list[list[int]] = []
        plan = self._plan(graph, partial(_as_far_as_tokens, model=self._model, keep=_KeepTokens(answers=answers)))
        with installed(plan, self._document, self._executor) as pipeline:
            for item in self._items:
                answers.append([])
                task = Task(pipeline, item)
                task.request = Request({"temperature": 0, "max_tokens": tokens.MOST_TOKENS})
                self._executor.scheduler.submit([task])
                task.wait()
                if isinstance(task.error, BudgetError):
                    raise task.error
        return answers


class _KeepTokens(Op):
    """Adds a generation's tokens to the last of `answers`."""

    answers: Any

    def contract(self, made: Type) -> Contract:
        return Contract(UNKNOWN, made.nbytes)

    def run(self, made: list[int]) -> None:
        self.answers[-1] += made


def _as_far_as_tokens(placed: Graph, model: str, keep: _KeepTokens) -> Graph:
    """Give a graph, ready to prepare, that hands the model's tokens to `keep` and does nothing after that."""
    types = dict(placed.types)

    def with_keeping(steps: Sequence[Step], ends: Sequence[Read]) -> list[Step]:
        block: list[Step] = []
        for step in steps:
            block.append(step)
            if isinstance(step, Repeat) and any(
                isinstance(inner, Infer) and inner.model == model for inner in step.steps
            ):
                slot = max([*types, *placed.inputs.values(), *placed.constants]) + 1
                types[slot] = UNKNOWN
                block.append(Call(name=step.name, op=keep, args=(Read(step.output),), output=slot))
        return block

    kept: list[Step] = []
    needed: set[int] = set()
    for step in reversed(in_every_block(with_keeping, placed.steps, ())):
        keeps_tokens = any(isinstance(inner, Call) and inner.op is keep for inner in walk([step]))
        if keeps_tokens or not needed.isdisjoint(step.writes):
            kept.insert(0, step)
            needed |= slots_used(step)
    still_run = {step.model for step in walk(kept) if isinstance(step, Infer)}
    placements = {name: placement for name, placement in placed.placements.items() if name in still_run}
    graph = replace(placed, steps=tuple(kept), outputs={}, partial=(), states=(), types=types, placements=placements)
    return schedule(add_copies(graph))
