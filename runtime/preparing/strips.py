"""Works out a model's shapes at a few sizes, and from them the stretches that will run in strips."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tightrope.runtime.backends.steps import Steps
from tightrope.runtime.onnx.pieces import Cutter
from tightrope.runtime.onnx.strips.tensors import Sample
from tightrope.runtime.preparing.passes import known_inputs
from tightrope.runtime.preparing.probes import AxisGuess, Sizes, doubled
from tightrope.schemas.facts import Probe


def cut_into_strips(steps: Steps, cutter: Cutter, guesses: Sequence[AxisGuess]) -> None:
    """Have the cutter make a segment of each stretch, if the model's shapes can be worked out."""

    def sample_for(probes: Mapping[str, Probe]) -> Sample | None:
        inputs = known_inputs(probes)
        return steps.infer_types(cutter.skeleton.model, [inputs[name] for name in cutter.input_types])

    def samples_around(guess: AxisGuess, base: Sizes) -> list[Sample]:
        points = [base, *(doubled(base, axis) for axis in range(len(base)))]
        return list(filter(None, (sample_for(guess.probes_at(point)) for point in points)))

    for guess in guesses:
        for base in guess.large_sizes():
            if sample := sample_for(guess.probes_at(base)):
                cutter.split_norms(sample)
                cutter.use_strips(samples_around(guess, base))
                return
