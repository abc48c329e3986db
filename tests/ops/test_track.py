"""`track`, through pipelines."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tightrope import InputError, Pipeline, PipelineError


def tracker(more_nodes={}, **parameters):  # noqa: B006 (it is never changed)
    nodes = {
        "found": {"op": "python", "call": lambda text: json.loads(text)},
        "followed": {"op": "track", **parameters},
    }
    return Pipeline({"inputs": {"text": "text"}, "nodes": nodes | more_nodes})


def at(x, y=0, score=0.9, **more):
    return {"box": [x, y, x + 40, y + 40], "score": score, **more}


def ids(runner, *frames):
    return [[each.id for each in runner.run(json.dumps(frame))["followed"]] for frame in frames]


def test_objects_that_cross_keep_their_ids():
    with tracker() as pipeline:
        assert ids(pipeline, *([at(10 * step), at(200 - 10 * step, 5)] for step in range(21))) == [[1, 2]] * 21


def test_an_unseen_object_is_awaited_where_it_was_heading_for_as_long_as_its_patience():
    moving = [[at(15 * step)] for step in range(8)]
    with tracker(patience=10) as pipeline:
        assert ids(pipeline.stream(), *moving, *[[]] * 10, [at(15 * 18)])[-1] == [1]
        assert ids(pipeline.stream(), *moving, *[[]] * 11, [at(15 * 19)])[-1] == [2]


def test_a_weak_detection_continues_a_track_but_starts_none_and_a_confident_one_chooses_first():
    with tracker(new_score=0.4) as pipeline:
        frames = [at(0)], [at(0, score=0.1, index=3), at(500, score=0.1)], [at(0, score=0.45), at(8)]
        assert ids(pipeline, *frames) == [[1], [1], [2, 1]]


def test_one_object_that_is_given_two_classes_has_one_id_and_is_new_once():
    with tracker() as pipeline:
        followed = pipeline.run(json.dumps([at(1, score=0.6, index=1), at(0, index=2), at(25, index=3)]))["followed"]
    assert [(each.id, each.new) for each in followed] == [(1, False), (1, True), (2, True)]


def test_a_node_can_run_once_for_each_new_id():
    named = []
    once = {
        "op": "python",
        "call": lambda number: named.append(number) or "a name",
        "in": "item.id",
        "when": "item.new",
    }
    with tracker({"names": {"for_each": "followed", "nodes": {"name": once}}}) as pipeline:
        frames = [at(0)], [at(3), at(300)], [], [at(300)]
        names = [pipeline.run(json.dumps(frame))["names"] for frame in frames]
    assert (named, names) == ([1, 2], [["a name"], [None, "a name"], [], [None]])


def test_what_cannot_be_followed_is_refused_and_leaves_the_state():
    with tracker() as pipeline:
        ids(pipeline, [at(0)])
        for bad in ([{"score": 1}], [{"box": [1, 2]}], [at(float("nan"))], [3]):
            with pytest.raises(InputError, match="box"):
                ids(pipeline, bad)
        assert ids(pipeline, [at(0)]) == [[1]]
    with pytest.raises(PipelineError, match="inside a loop"):
        tracker({"again": {"for_each": "found", "nodes": {"inner": {"op": "track"}}}})


@pytest.mark.slow
def test_every_detection_gets_an_id_of_its_own_and_is_new_only_once():
    boxes = st.builds(at, st.integers(0, 200), st.integers(0, 60), st.floats(0, 1))

    @settings(max_examples=30, derandomize=True, deadline=None)
    @given(st.lists(st.lists(boxes, max_size=6), max_size=6))
    def check(frames):
        known = set()
        with pipeline.stream() as stream:
            for frame in frames:
                followed = stream.run(json.dumps(frame))["followed"]
                assert [each.box for each in followed] == [each["box"] for each in frame]
                assert len({each.id for each in followed}) == len(frame)
                assert [each.new for each in followed] == [each.id not in known for each in followed]
                known |= {each.id for each in followed}

    with tracker(max=4, patience=1) as pipeline:
        check()
