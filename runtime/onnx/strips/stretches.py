"""Chooses the stretches: runs of local operators around the large tensors, each of which becomes a segment.

The line of nodes is walked from its end. A node that reads or makes a large tensor ends a stretch, which then takes in
the nodes that feed it, for as long as they are local, their tensors are large, and the strips would overlap little.
A tensor that is also read elsewhere must exist whole anyway, so it is never taken in. Of the axes along which this can
be done, the one that holds least is chosen.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from onnx import NodeProto

from tightrope.runtime.onnx.flow import Flow, reads_of
from tightrope.runtime.onnx.strips.locality import Reaches, reaches_of
from tightrope.runtime.onnx.strips.tensors import Tensors, UnknownTensor
from tightrope.schemas.strips import LEAST_WORK_BYTES, StripAxis, Strips

LARGE_BYTES = LEAST_WORK_BYTES
_MATTERS = 1 / 16  # A tensor with less than this share of the model's largest does not decide its peak.
_SMALL_SHARE = 1 / 5  # Of the most that must exist whole, at the ends of any stretch.
_WORTH_TAKING_IN = 1 / 8  # Of the stretch's largest tensor.
_MOST_OVERLAP = 1 / 10  # Of the axis. It may be twice that for the sake of the stretch's largest tensors.


@dataclass(frozen=True, slots=True)
class Stretch:
    """Some nodes, in order, and how each tensor in them is divided. Only the last node's outputs leave it."""

    nodes: tuple[NodeProto, ...]
    axes: Mapping[str, StripAxis]
    margin: int
    overlap: int

    def strips_for(self, inputs: Sequence[str]) -> Strips:
        """Describe it for a segment with these inputs."""
        outputs = self.axes[self.nodes[-1].output[0]]
        return Strips(tuple(self.axes.get(name) for name in inputs), outputs, self.margin, self.overlap)


@dataclass(frozen=True, slots=True)
class _Division:
    """How a tensor is divided in a draft. Two readers must agree on it."""

    axis: int
    step: Fraction  # Its entries for each entry of the stretch's output.


@dataclass(slots=True)
class _Draft:
    """A stretch as it grows backwards."""

    members: dict[int, Reaches] = field(default_factory=dict)  # By position in the line, last node first.
    divisions: dict[str, _Division | None] = field(default_factory=dict)  # None is for a tensor that is read whole.
    overlaps: dict[str, float] = field(default_factory=dict)  # As a share of the axis, from that tensor to the end.
    largest_bytes: int = 0
    weight_bytes: int = 0
    is_cut_short: bool = False  # By a limit, and not by the graph.


def find_stretches(flow: Flow, tensors: Tensors, opset: int, segment_bytes: int) -> list[NodeProto | Stretch]:
    """Give the flow's line with each stretch in the place of its last node."""
    return _Finder(flow, tensors, opset, segment_bytes).line()


class _Finder:
    def __init__(self, flow: Flow, tensors: Tensors, opset: int, segment_bytes: int) -> None:
        self._flow = flow
        self._tensors = tensors
        self._opset = opset
        self._segment_bytes = segment_bytes
        self._readers: dict[str, set[int]] = defaultdict(set)  # The model's outputs are read just past the line's end.
        for position, names in enumerate([*map(reads_of, flow.line), flow.outputs]):
            for name in flow.dependencies(names).tensors:
                self._readers[name].add(position)

    def line(self) -> list[NodeProto | Stretch]:
        drafts = self._worth_cutting(self._drafts())
        taken = {position for draft in drafts.values() for position in draft.members}
        line: list[NodeProto | Stretch] = []
        for position, node in enumerate(self._flow.line):
            if position in drafts:
                line.append(self._finished(drafts[position]))
            elif position not in taken:
                line.append(node)
        return line

    def _drafts(self) -> dict[int, _Draft]:
        """Give the best draft around each large tensor, by the position of its last node."""
        nodes = self._flow.line
        largest = max((self._made_bytes(node) for node in nodes), default=0)
        large = max(LARGE_BYTES, _MATTERS * largest)
        taken: set[int] = set()
        drafts = {}
        for position in reversed(range(len(nodes))):
            is_large = position not in taken and self._touched_bytes(nodes[position]) > large
            if is_large and (draft := self._best_draft(position)):
                drafts[position] = draft
                taken.update(draft.members)
        return drafts

    def _worth_cutting(self, drafts: Mapping[int, _Draft]) -> dict[int, _Draft]:
        """Leave out the drafts that would hardly lower the peak, since the tensors at each cut are copied."""
        line = self._flow.line
        end_bytes = {last: self._entering_bytes(draft) + self._made_bytes(line[last]) for last, draft in drafts.items()}
        small = _SMALL_SHARE * max(end_bytes.values(), default=0)
        # A tensor that is larger than the ends of its stretch may grow faster too, as the scores of attention do.
        return {last: draft for last, draft in drafts.items() if draft.largest_bytes > min(small, end_bytes[last])}

    def _made_bytes(self, node: NodeProto) -> int:
        return sum(map(self._tensors.nbytes, node.output))

    def _touched_bytes(self, node: NodeProto) -> int:
        return max(map(self._tensors.nbytes, (*node.input, *node.output)))

    def _best_draft(self, last: int) -> _Draft | None:
        try:
            shape = self._tensors.shape(self._flow.line[last].output[0])
            drafts = [self._trimmed(last, axis) for axis, size in enumerate(shape) if size > 1]
        except UnknownTensor:
            return None
        # Of equal drafts, the first has the outermost axis, whose strips are the cheapest to copy.
        return min((draft for draft in drafts if draft.members), key=self._held_bytes, default=None)

    def _trimmed(self, last: int, axis: int) -> _Draft:
        """Give the draft for an axis. One that a limit ends goes back to a place where less enters it."""
        draft = self._grown(last, axis, len(self._flow.line))
        if not draft.is_cut_short:
            return draft
        count = len(draft.members)
        shorter = [self._grown(last, axis, most) for most in range(count - 1, count // 2, -1)]
        return min([draft, *shorter], key=self._entering_bytes)

    def _grown(self, last: int, axis: int, most_nodes: int) -> _Draft:
        draft, line = _Draft(), self._flow.line
        if not self._take_in(draft, last, _Division(axis, Fraction(1)), 0.0):
            return draft
        for position in reversed(range(last)):
            read = [name for name in line[position].output if name in self._readers]
            if len(draft.members) >= most_nodes:
                break
            if not read or not all(self._readers[name] <= draft.members.keys() for name in read):
                continue
            division, *others = {draft.divisions.get(name) for name in read}
            if division and not others and self._made_bytes(line[position]) >= _WORTH_TAKING_IN * draft.largest_bytes:
                self._take_in(draft, position, division, max(draft.overlaps[name] for name in read))
        return draft

    def _take_in(self, draft: _Draft, position: int, made: _Division, overlap_after: float) -> bool:
        """Add a node to the draft if it can be, and say whether it was."""
        node = self._flow.line[position]
        reaches = reaches_of(node, made.axis, self._tensors, self._opset)
        if reaches is None:
            return False
        divisions, overlaps = dict(draft.divisions), dict(draft.overlaps)
        made_length = self._tensors.shape(node.output[0])[made.axis]
        for index, name in enumerate(node.input):
            reach = reaches.get(index)
            division = _Division(reach.axis, made.step / reach.scale) if reach else None
            if divisions.setdefault(name, division) != division:
                return False
            if reach:
                length = self._tensors.shape(name)[reach.axis]
                lost = max(0.0, length - float(made_length / reach.scale))
                overlaps[name] = max(overlaps.get(name, 0), overlap_after + (2 * reach.spread + lost) / length)

        weight_bytes = draft.weight_bytes + self._flow.weight_bytes(node)
        is_largest = self._made_bytes(node) >= draft.largest_bytes
        overlaps_much = max(overlaps[node.input[index]] for index in reaches) > _MOST_OVERLAP * (1 + is_largest)
        if overlaps_much or (draft.members and weight_bytes > max(self._segment_bytes, draft.weight_bytes)):
            draft.is_cut_short = True
            return False
        draft.members[position] = reaches
        draft.divisions = divisions | dict.fromkeys(filter(None, node.output), made)
        draft.overlaps, draft.weight_bytes = overlaps, weight_bytes
        draft.largest_bytes = max(draft.largest_bytes, self._touched_bytes(node))
        return True

    def _entering_bytes(self, draft: _Draft) -> int:
        made = {name for position in draft.members for name in self._flow.line[position].output}
        return sum(self._tensors.nbytes(name) for name in draft.divisions.keys() - made)

    def _held_bytes(self, draft: _Draft) -> float:
        """Estimate what differs between drafts with one end: the inputs, and the work of the shortest strip."""
        share = 3 * max(draft.overlaps.values())
        for name, division in draft.divisions.items():
            if division:
                share = max(share, 1 / self._tensors.shape(name)[division.axis])
        return self._entering_bytes(draft) + max(LEAST_WORK_BYTES, 2 * draft.largest_bytes * share)

    def _finished(self, draft: _Draft) -> Stretch:
        """Choose the unit, and follow the effect of a cut from the inputs to the output."""
        divisions = {name: division for name, division in draft.divisions.items() if division}
        unit = math.lcm(*(division.step.denominator for division in divisions.values()))
        axes = {name: StripAxis(division.axis, int(division.step * unit)) for name, division in divisions.items()}
        nodes, margins = [], defaultdict[str, int](int)
        for position, reaches in sorted(draft.members.items()):
            node = self._flow.line[position]
            nodes.append(node)
            spoilt = [(margins[node.input[index]] + reach.spread) * reach.scale for index, reach in reaches.items()]
            margins.update(dict.fromkeys(node.output, math.ceil(max(spoilt))))

        output = nodes[-1].output[0]
        lengths = {name: self._tensors.shape(name)[axis.index] / axis.step for name, axis in axes.items()}
        # Convolutions with no padding make the output shorter than the inputs, which strips make up for too.
        overlap = 2 * margins[output] / unit + max(lengths.values()) - lengths[output]
        return Stretch(tuple(nodes), axes, margins[output], math.ceil(overlap) + (overlap > 0))
