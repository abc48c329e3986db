"""Following boxes from frame to frame, after ByteTrack (Zhang et al., 2022).

Each track predicts its next box with a Kalman filter of constant velocity. The confident detections are matched to the
tracks first, and the weak ones then get the tracks that are left: a half-hidden object scores low, and should keep its
id. The filter treats a box's centre and size as four separate numbers, so it needs no matrices.
"""

from __future__ import annotations

import numpy as np

from tightrope.schemas.values import Array

TRACK = np.dtype(
    [
        ("id", "f8"),
        ("index", "f8"),  # The class of its last detection.
        ("missed", "f8"),  # Frames since that one.
        ("position", "f8", 4),  # Centre x, centre y, width and height.
        ("velocity", "f8", 4),
        ("position_variance", "f8", 4),
        ("covariance", "f8", 4),
        ("velocity_variance", "f8", 4),
    ]
)
UNMATCHED = -1

# Standard deviations, as shares of the box's size.
_POSITION_NOISE = 1 / 20
_VELOCITY_NOISE = 1 / 40
_SAME_OBJECT_IOU = 0.7
_SAME_CLASS_BONUS = 0.1  # It only settles near ties, since a detector may change its mind about an object.


def positions_of(boxes: Array) -> Array:
    """Turn boxes [x1, y1, x2, y2] into their centres and sizes."""
    return np.concatenate(((boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]), axis=1)


def started(ids: Array, positions: Array, classes: Array) -> Array:
    """Make a track for each position. Little is known of its speed yet."""
    tracks = np.zeros(len(ids), TRACK)
    tracks["id"], tracks["index"], tracks["position"] = ids, classes, positions
    tracks["position_variance"] = _variance(positions, 2 * _POSITION_NOISE)
    tracks["velocity_variance"] = _variance(positions, 10 * _VELOCITY_NOISE)
    return tracks


def predict(tracks: Array) -> None:
    """Move the tracks on by one frame."""
    tracks["velocity"][tracks["missed"] > 0, 2:] = 0  # A box that is not seen would otherwise shrink to nothing.
    tracks["missed"] += 1
    position_noise = _variance(tracks["position"], _POSITION_NOISE)
    tracks["position_variance"] += 2 * tracks["covariance"] + tracks["velocity_variance"] + position_noise
    tracks["covariance"] += tracks["velocity_variance"]
    tracks["velocity_variance"] += _variance(tracks["position"], _VELOCITY_NOISE)
    tracks["position"] += tracks["velocity"]


def corrected(tracks: Array, positions: Array, classes: Array) -> Array:
    """Give the tracks as they are once each has been seen at its position."""
    after = tracks.copy()
    spread = tracks["position_variance"] + _variance(positions, _POSITION_NOISE)
    position_gain, velocity_gain = tracks["position_variance"] / spread, tracks["covariance"] / spread
    surprise = positions - tracks["position"]
    after["position"] += position_gain * surprise
    after["velocity"] += velocity_gain * surprise
    after["velocity_variance"] -= velocity_gain * tracks["covariance"]
    after["position_variance"] *= 1 - position_gain
    after["covariance"] *= 1 - position_gain
    after["missed"], after["index"] = 0, classes
    return after


def originals(positions: Array, scores: Array, classes: Array) -> Array:
    """Give, for each detection, the best one of the same object. A detector that wavers gives a box for each class."""
    found = np.arange(len(positions))
    is_open = np.ones(len(positions), bool)
    for best in np.argsort(-scores, kind="stable"):
        if is_open[best]:
            is_same = _overlaps(positions[[best]], positions, 1)[0] >= _SAME_OBJECT_IOU
            copies = is_open & is_same & (classes != classes[best])
            found[copies] = best
            is_open[copies] = is_open[best] = False
    return found


def matches(tracks: Array, positions: Array, classes: Array, is_confident: Array, least_iou: float) -> Array:
    """Give the row of each detection's track, or UNMATCHED."""
    rows = np.full(len(positions), UNMATCHED)
    bonus = _SAME_CLASS_BONUS * (classes[:, None] == tracks["index"])
    # The last round doubles the boxes, for objects that moved far between two frames.
    for candidates, scale in ((is_confident, 1), (~is_confident, 1), (is_confident, 2)):
        overlaps = _overlaps(positions, tracks["position"], scale)
        merits = np.where(overlaps >= least_iou, overlaps + bonus, 0)
        merits[~candidates | (rows != UNMATCHED)] = 0
        merits[:, rows[rows != UNMATCHED]] = 0
        while merits.any():
            detection, track = np.unravel_index(merits.argmax(), merits.shape)
            rows[detection] = track
            merits[detection] = merits[:, track] = 0
    return rows


def _variance(positions: Array, share: float) -> Array:
    return np.square(share * np.maximum(positions[:, [2, 3, 2, 3]], 1e-6))


def _overlaps(first: Array, second: Array, scale: float) -> Array:
    """Give the intersection over union of every pair, with the boxes enlarged about their centres."""
    centres, other_centres = first[:, None, :2], second[None, :, :2]
    sizes, other_sizes = scale * np.maximum(first[:, None, 2:], 0), scale * np.maximum(second[None, :, 2:], 0)
    starts = np.maximum(centres - sizes / 2, other_centres - other_sizes / 2)
    ends = np.minimum(centres + sizes / 2, other_centres + other_sizes / 2)
    shared = np.maximum(ends - starts, 0).prod(axis=2)
    return np.asarray(shared / np.maximum(sizes.prod(axis=2) + other_sizes.prod(axis=2) - shared, 1e-12))
