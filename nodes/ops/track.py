"""The `track` op."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeInt

from tightrope.nodes import tracking
from tightrope.nodes.base import Contract, Mismatch, expect
from tightrope.nodes.stateful import StatefulOp
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import TYPICAL_LENGTH, UNKNOWN, ListType, NumberType, RecordType, Type
from tightrope.schemas.values import Array, Record

_TRACK_NUMBERS = tracking.TRACK.itemsize // 8
_PAIR_BYTES = 128  # For the tables that set each detection beside each track.


class Track(StatefulOp):
    """Follow detections from frame to frame, in the manner of ByteTrack. Each gets an `id` that lasts, and `new`.

    It takes a list of records with a `box`. Ids count from 1 in each stream, so in each video or camera. `new` is true
    only the first time that an id is given: in a `for_each`, `when: item.new` runs a node once for each object.
    An object keeps its id if its class changes, and boxes of different classes that nearly coincide share one.
    """

    high_score: float = 0.5
    """Detections that score this much choose their tracks first."""
    new_score: float = 0
    """A detection that continues no track is left out, unless it scores this much. Set it, and a low `min_score` on
    `detections`, to follow an object while it is half hidden without giving ids to noise."""
    iou: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The least overlap between a detection and the box that its track predicts."""
    patience: NonNegativeInt = 30
    """For how many frames an object may be unseen and keep its id. Only frames that run are counted."""
    max: Annotated[int, Field(gt=0, le=4096)] = 256
    """The most objects that are remembered. Those that have been unseen longest are forgotten first."""

    def initial_state(self) -> Array:
        # The last id that was given, and then the tracks. A place with the id 0 is empty.
        return np.zeros(1 + self.max * _TRACK_NUMBERS)

    def contract(self, detections: Type, state: Type) -> Contract:
        listed = expect(detections, ListType, "detections")
        element = listed.element
        if isinstance(element, RecordType) and "box" in element.fields:
            element = RecordType({**element.fields, "id": NumberType(), "new": NumberType()})
        elif element != UNKNOWN:
            raise Mismatch("needs a list of records with a `box`, as `detections` gives", "detections")
        count = TYPICAL_LENGTH if listed.most is None else listed.most
        scratch_bytes = count * self.max * _PAIR_BYTES + 4 * (count + self.max) * tracking.TRACK.itemsize
        return Contract(RecordType({"value": ListType(element, listed.most), "state": state}), scratch_bytes)

    def run(self, detections: Sequence[Mapping[str, Any]], state: Array) -> Record:
        positions, scores, classes = _columns(detections)
        originals = tracking.originals(positions, scores, classes)
        objects, object_of = np.unique(originals, return_inverse=True)
        ids, following = self._step(positions[objects], scores[objects], classes[objects], state)
        followed = [
            Record(detection, id=number, new=bool(number > state[0] and originals[row] == row))
            for row, (detection, number) in enumerate(zip(detections, ids[object_of].tolist(), strict=True))
            if number
        ]
        return Record(value=followed, state=following)

    def _step(self, positions: Array, scores: Array, classes: Array, state: Array) -> tuple[Array, Array]:
        """Give each object's id, or 0 for one that is left out, and the next state."""
        last_id, places = int(state[0]), state[1:].view(tracking.TRACK)
        tracks = places[places["id"] > 0]
        tracking.predict(tracks)

        rows = tracking.matches(tracks, positions, classes, scores >= self.high_score, self.iou)
        is_known = rows != tracking.UNMATCHED
        is_new = ~is_known & (scores >= self.new_score)
        seen = rows[is_known]
        tracks[seen] = tracking.corrected(tracks[seen], positions[is_known], classes[is_known])
        ids = np.zeros(len(positions), np.int64)
        ids[is_known] = tracks["id"][seen]
        ids[is_new] = last_id + 1 + np.arange(is_new.sum())

        tracks = np.concatenate((tracks, tracking.started(ids[is_new], positions[is_new], classes[is_new])))
        return ids, self._packed(tracks, last_id + int(is_new.sum()))

    def _packed(self, tracks: Array, last_id: int) -> Array:
        """Give the state that holds the tracks which are worth remembering."""
        tracks = tracks[tracks["missed"] <= self.patience]
        tracks = tracks[np.argsort(tracks["missed"], kind="stable")[: self.max]]
        state = self.initial_state()
        state[0] = last_id
        state[1:].view(tracking.TRACK)[: len(tracks)] = tracks
        return state


def _columns(detections: Sequence[Mapping[str, Any]]) -> tuple[Array, Array, Array]:
    """Give the detections' positions, scores and classes."""
    try:
        boxes = np.array([detection["box"] for detection in detections], float).reshape(len(detections), 4)
        scores = np.array([detection.get("score", 1) for detection in detections], float)
        classes = np.array([detection.get("index", 0) for detection in detections], float)
    except (LookupError, TypeError, ValueError):
        raise InputError("needs a list of records, each with a `box` of four numbers") from None
    if not np.isfinite(boxes).all():
        raise InputError("a box holds NaN or an infinity, so it cannot be followed")
    return tracking.positions_of(boxes), scores, classes
