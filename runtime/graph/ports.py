"""What each input of a model accepts from one item. Checking and running both ask here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tightrope.schemas.dtypes import DTYPES, STRING
from tightrope.schemas.errors import InputError, did_you_mean
from tightrope.schemas.signature import Signature
from tightrope.schemas.spec import ModelSpec, sizes_of
from tightrope.schemas.types import TensorType

_TYPICAL_AXIS = 64  # A multiple of the strides that convolutional models insist on.


@dataclass(frozen=True, slots=True)
class ModelInput:
    """One input of a model, as the pipeline's `shapes` and `batch` narrow it."""

    type: TensorType  # For one item: axis 0 is free if items are joined along it.
    bounds: tuple[Sequence[int] | None, ...] | None = None  # From `shapes`.
    joined: bool = False
    batches: tuple[int, ...] = ()  # If joined, and the model takes only some sizes of batch: those, rising.

    def complaint(self, given: TensorType) -> str | None:
        """Say why the model cannot take `given` and what would fix it, or give None if it can."""
        wanted = self.type
        if not TensorType(given.dtype).agrees_with(TensorType(wanted.dtype)):
            return f"; set `dtype: {wanted.dtype}` on the node that makes it, or add a `cast` node"
        if not given.agrees_with(wanted):
            return _shape_hint(given, wanted)
        for axis, (size, allowed) in enumerate(zip(given.shape or (), self.bounds or (), strict=False)):
            if size is not None and allowed is not None and size not in allowed:
                shown = f"{allowed[0]}..{allowed[-1]}" if isinstance(allowed, range) else str(list(allowed))
                return f", with axis {axis} in {shown}; resize or pad it, or widen the model's `shapes`"
        return None

    def require(self, given: TensorType, model: str, name: str) -> None:
        """Raise InputError if the model cannot take this tensor of a real item."""
        if (complaint := self.complaint(given)) is not None:
            raise InputError(f"got {given}, but input {name!r} of model {model!r} needs {self.type}{complaint}")

    def example(self, certain: TensorType, estimated: TensorType) -> TensorType:
        """Give a type to plan for: the largest that `shapes` allows, wherever the pipeline does not fix a size."""
        ranks = [
            len(shape) for shape in (self.bounds, self.type.shape, certain.shape, estimated.shape) if shape is not None
        ]
        rank = ranks[0] if ranks else 1
        bounds = self.bounds or (None,) * rank

        def size_in(kind: TensorType, axis: int) -> int | None:
            return kind.shape[axis] if kind.shape is not None and len(kind.shape) == rank else None

        def size(axis: int) -> int:
            if fixed := size_in(self.type, axis) or size_in(certain, axis):
                return fixed
            if allowed := bounds[axis]:
                return allowed[-1]
            return size_in(estimated, axis) or (_TYPICAL_AXIS if axis else 1)

        return TensorType(self.type.dtype or estimated.dtype or "float32", tuple(map(size, range(rank))))


def _shape_hint(given: TensorType, wanted: TensorType) -> str:
    have, want = given.shape or (), wanted.shape or ()
    if len(have) == len(want) == 4:
        for layout, order in (("nhwc", (0, 2, 3, 1)), ("nchw", (0, 3, 1, 2))):
            if TensorType(shape=tuple(have[axis] for axis in order)).agrees_with(wanted):
                return f"; set `layout: {layout}` on the normalize node"
    if len(have) == len(want) == 4 and have[1] == 3 and 1 in (want[1], want[3]) and 3 not in (want[1], want[3]):
        return "; set `channels: gray` on the normalize node"
    if have and want and TensorType(shape=have[1:]).agrees_with(TensorType(shape=want[1:])):
        return f"; if axis 0 is a batch, set `batch: {want[0]}` on the model"
    if len(have) == len(want) == 4 and have[1] == want[1] == 3 and want[2] and want[3]:
        return f"; resize or crop the image to {want[2]}x{want[3]}"
    return ""


def ports_of(spec: ModelSpec, signature: Signature) -> dict[str, ModelInput]:
    """Give a port for each input of a model. Raises ValueError if the spec does not suit the model."""
    if len(signature.entries) > 1 and not spec.entry:
        raise ValueError(f"its file packs several models; set `entry` to one of {', '.join(signature.entries)}")
    for name, declared in (*signature.inputs.items(), *signature.outputs.items()):
        if declared.dtype not in (None, STRING, *DTYPES):
            side = "input" if name in signature.inputs else "output"
            raise ValueError(
                f"its {side} {name!r} is of type {declared.dtype}; "
                f"export it with only tensors of {', '.join(DTYPES)} or {STRING}"
            )
    for name in spec.shapes.keys() - signature.inputs.keys():
        raise ValueError(f"`shapes` names {name!r}, which is not an input{did_you_mean(name, signature.inputs)}")
    ports = {name: _port(name, declared, spec) for name, declared in signature.inputs.items()}
    if spec.batch and not any(port.joined for port in ports.values()):
        raise ValueError(f"`batch: {spec.batch}` needs an input whose axis 0 is dynamic or {spec.batch}")
    return ports


def _port(name: str, declared: TensorType, spec: ModelSpec) -> ModelInput:
    shape = declared.shape
    bounds: tuple[Sequence[int] | None, ...] | None = None
    if name in spec.shapes:
        allowed = tuple(sizes_of(axis) for axis in spec.shapes[name])
        fixed = declared.shape if declared.shape is not None else (None,) * len(allowed)
        axes = list(zip(fixed, allowed, strict=False))
        if len(fixed) != len(allowed) or any(size and size not in sizes for size, sizes in axes):
            raise ValueError(f"`shapes` gives {name!r} as {list(spec.shapes[name])}, but the model takes {declared}")
        shape = tuple(sizes[0] if len(sizes) == 1 else size for size, sizes in axes)
        bounds = allowed
    if not spec.batch or not shape or not declared.shape or declared.shape[0] not in (None, spec.batch):
        return ModelInput(TensorType(declared.dtype, shape), bounds)

    batches: tuple[int, ...] = ()
    if declared.shape[0]:
        batches = (spec.batch,)
    elif bounds and isinstance(bounds[0], tuple) and len(bounds[0]) > 1:
        batches = bounds[0]
    bounds_of_one_item = (None, *bounds[1:]) if bounds else None
    return ModelInput(TensorType(declared.dtype, (None, *shape[1:])), bounds_of_one_item, joined=True, batches=batches)
