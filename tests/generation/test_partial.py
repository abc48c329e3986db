"""Partial results: pieces come as they are made, add up to the result, and never come twice."""

import concurrent.futures
import threading

import numpy as np
import pytest

from support.decoders import export
from tightrope import Contract, InputError, Op, Pipeline, PipelineError, Runtime
from tightrope.pipeline import view_of

MiB = 1 << 20
PATIENCE = 60
PROMPT = [[5, 17, 40, 8]]


class Letters(Op):
    """Gives a letter for each token."""

    def run(self, tokens):
        return "".join(chr(ord("a") + token % 26) for token in tokens)

    run_partial = run


class Triples(Op):
    """Divides a text into threes. The last may be shorter, so it is not known until the text has ended."""

    def run(self, text):
        return [text[start : start + 3] for start in range(0, len(text), 3)]

    def run_partial(self, text):
        return self.run(text[: len(text) // 3 * 3])


class Shout(Op):
    """Takes `nbytes` at run time, which no plan knows of."""

    nbytes: int = 0

    def cost(self, text):
        return self.nbytes

    def contract(self, text):
        return Contract(text)

    def run(self, text):
        return text.upper()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return export(tmp_path_factory.mktemp("decoder"), "decoder")


def speaking(folder, op=None, max_tokens=20):
    return {
        "inputs": {"ids": {"type": "tensor", "dtype": "int64", "shape": [1, None]}},
        "models": {"m": folder},
        "nodes": {
            "tokens": {"op": "generate", "model": "m", "max_tokens": max_tokens},
            "text": {"op": Letters},
            "words": {"op": Triples},
            "loud": {"for_each": "words", "nodes": {"word": {"op": op or Shout}}},
        },
        "outputs": ["text", "loud"],
        "partial": ["text", "loud"],
    }


def pieces_of(events, name):
    return [event.value for event in events if event.output == name]


def listing(**nodes):
    body = {"for_each": "x", "nodes": {"number": {"op": "python", "call": int}, **nodes}}
    return {"inputs": {"x": "tensor"}, "nodes": {"numbers": body}, "partial": "numbers"}


@pytest.mark.slow
def test_a_loop_starts_on_a_list_that_is_still_growing(folder):
    with Pipeline(speaking(folder), threads=1) as pipeline:
        *events, last = pipeline.events(PROMPT)
        assert last.result.to_dict() == pipeline.run(PROMPT).to_dict()
    assert pieces_of(events, "text") == list(last.result.text)
    assert pieces_of(events, "loud") == last.result.loud
    assert [event.output for event in events[:8]] == ["text", "text", "text", "loud"] * 2


@pytest.mark.slow
def test_a_loop_waits_for_its_turn_if_the_budget_has_no_room_beside_the_generation(folder):
    spec = speaking(folder, Shout(nbytes=160 * MiB))
    # This is held until the generation has ended, as a large cache is.
    spec["nodes"] = {
        "ballast": {"op": "python", "call": lambda ids: {"ids": ids, "more": np.zeros(160 * MiB, np.uint8)}},
        "prompt": {"op": "python", "call": lambda ballast: ballast["ids"]},
        **spec["nodes"],
        "held": {"op": "python", "call": lambda tokens, ballast: 0, "in": ["tokens", "ballast"]},
    }
    with Pipeline(spec, threads=1) as roomy:
        expected = roomy.run(PROMPT)
    with Pipeline(spec, memory="300MiB", threads=1) as pipeline:
        *events, last = pipeline.events(PROMPT)
    assert last.result.to_dict() == expected.to_dict()
    assert [event.output for event in events] == ["text"] * 20 + ["loud"] * 7
    assert pieces_of(events, "loud") == expected.loud


@pytest.mark.slow
def test_an_item_that_starts_again_repeats_nothing_and_draws_the_same(folder):
    calls, has_begun, has_ended = [], threading.Event(), threading.Event()

    class Large(Op):
        """It fits only when no other item holds memory."""

        def cost(self, text):
            calls.append(text)
            has_ended.set()
            return 220 * MiB

        def run(self, text):
            return len(text)

    def hold(value):
        has_begun.set()
        return {"is_done": has_ended.wait(0.01), "ballast": np.zeros(100 * MiB, np.uint8)}

    spec = speaking(folder)
    spec["nodes"]["tokens"]["temperature"] = 2
    spec["nodes"]["length"] = {"op": Large, "in": "text"}
    spec["outputs"].append("length")
    carry = {"value": {"initial": "x", "next": "held"}}
    block = {
        "repeat": 10**6,
        "carry": carry,
        "until": "held.is_done",
        "nodes": {"held": {"op": "python", "call": hold}},
    }
    with Runtime("300MiB") as runtime:
        pipeline = Pipeline(spec, runtime=runtime, threads=1)
        holder = Pipeline({"inputs": {"x": "tensor"}, "nodes": {"y": block}}, runtime=runtime, threads=1)
        holder.submit([0])
        assert has_begun.wait(PATIENCE)
        *events, last = pipeline.events(PROMPT)
    assert calls == [last.result.text] * 2
    assert "".join(pieces_of(events, "text")) == last.result.text
    assert pieces_of(events, "loud") == last.result.loud


@pytest.mark.slow
def test_cancelling_stops_at_the_next_token(folder):
    pieces, is_submitted = [], threading.Event()

    def cancel_at_the_third(event):
        pieces.append(event.value)
        if len(pieces) == 3:
            assert is_submitted.wait(PATIENCE)
            future.cancel()

    with Pipeline(speaking(folder), threads=1) as pipeline:
        turns = []
        view_of(pipeline).observe(lambda kind, name, *_: turns.append(name))
        future = pipeline.submit(PROMPT, on_partial=cancel_at_the_third)
        is_submitted.set()
        concurrent.futures.wait([future], PATIENCE)
    assert len(pieces) == turns.count("tokens/decoder") == 3


def test_the_elements_of_a_loop_come_one_by_one():
    has_read = threading.Event()

    def after_the_first(number):
        return number if number == 1 or has_read.wait(PATIENCE) else None

    with Pipeline(listing(waited={"op": "python", "call": after_the_first})) as pipeline:
        assert pipeline.partial == ("numbers",)
        events = pipeline.events([1, 2, 3])
        assert next(events).value == 1
        has_read.set()
        *rest, last = events
    assert [event.value for event in rest] == [2, 3]
    assert (last.output, last.result.numbers) == (None, [1, 2, 3])


def test_a_part_of_a_growing_list_comes_only_when_the_list_is_whole():
    spec = listing(text={"op": "python", "call": lambda number: str(number) * number})
    with Pipeline(spec | {"outputs": {"last": "numbers.-1"}, "partial": ["last"]}) as pipeline:
        assert pieces_of(pipeline.events([1, 2, 3]), "last") == ["333"]


def test_an_error_comes_after_the_pieces_before_it():
    with Pipeline(listing(inverse={"op": "python", "call": lambda number: 1 / number})) as pipeline:
        events = pipeline.events([2, 0, 1])
        assert next(events).value == 0.5
        with pytest.raises(InputError, match="ZeroDivisionError"):
            next(events)
        assert list(events) == []


def test_closing_the_events_cancels_the_item():
    seen, is_closed = [], threading.Event()

    def note(number):
        seen.append(number)
        return number == 0 or is_closed.wait(PATIENCE)

    with Pipeline(listing(noted={"op": "python", "call": note}), threads=1) as pipeline:
        with pipeline.events(np.arange(50)) as events:
            next(events)
        is_closed.set()
        assert list(events) == []
        pipeline.run([0])
    assert len(seen) <= 3


def test_a_value_that_cannot_grow_comes_whole_and_without_partial_only_the_result_does():
    spec = {"inputs": {"x": "text"}, "nodes": {"loud": {"op": Shout}}}
    with Pipeline(spec | {"partial": ["loud"]}) as pipeline:
        assert [event.value for event in pipeline.events("hello")] == ["HELLO", None]
    with Pipeline(spec) as pipeline:
        assert [event.result.loud for event in pipeline.events("hello")] == ["HELLO"]


@pytest.mark.parametrize(("name", "message"), [("xs", "is not an output"), ("y", "only texts, lists and sounds")])
def test_partial_must_name_an_output_that_has_pieces(name, message):
    with pytest.raises(PipelineError, match=message):
        Pipeline({"inputs": {"x": "tensor"}, "nodes": {"y": {"op": "softmax"}}, "partial": [name]})
