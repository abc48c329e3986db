"""The steps that an engine supplies to the preparation driver, which is in runtime/preparing/driver.py.

The driver cuts the model, chooses made-up inputs, keeps files in the cache and works out how sizes grow. An engine only
says how one part is optimised and how it is measured. All of this happens in a child process with a memory limit.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tightrope.schemas.errors import PipelineError, TightropeError
from tightrope.schemas.facts import Job, ModelFacts, Segment
from tightrope.schemas.strips import Strips
from tightrope.schemas.types import TensorType
from tightrope.schemas.values import Array, dtype_name

if TYPE_CHECKING:
    from onnx import ModelProto, TypeProto

    from tightrope.runtime.onnx.pieces import Piece

Known = TensorType | Array
"""What is known of a tensor without running anything: its type, or all of it if it is a small constant."""


def type_of_known(tensor: Known) -> TensorType:
    """Give the type of a tensor, whether or not its values are known."""
    return tensor if isinstance(tensor, TensorType) else TensorType(dtype_name(tensor), tensor.shape)


@dataclass(frozen=True, slots=True)
class Part:
    """The stretch of a model that becomes one segment. Its tensors have the model's own names."""

    piece: Piece | None  # It is None for a model in the engine's own format, which is never cut.
    digest: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    alive_after: frozenset[str]  # The tensors that later parts read, and the model's outputs.
    model_outputs: frozenset[str]
    strips: Strips | None = None
    divided: frozenset[str] = frozenset()  # The tensors that some part reads a strip at a time.


@dataclass(frozen=True, slots=True)
class OptimisedPart:
    """A part as the engine opens it."""

    part: Part
    key: str
    source: Path | bytes  # Its folder in the cache, or the model itself if that must stay off the disk.
    recipe: Mapping[str, Any]  # What `Steps.optimise` gave.

    def segment(self, **sizes: Any) -> Segment:
        """Describe it as a segment with these measurements."""
        part, is_cached = self.part, isinstance(self.source, Path)
        return Segment(self.key, part.inputs, part.outputs, cached=is_cached, strips=part.strips, **sizes)


@dataclass(frozen=True, slots=True)
class ProbeFeed:
    """Made-up inputs for one part, and bounds on the work block in which to try them."""

    arrays: Sequence[Array]
    least_work_bytes: int = 0
    most_work_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Measurement:
    """What opening a part took, and running it if it was given inputs."""

    segment: Segment
    output_types: Sequence[TypeProto]
    outputs: Sequence[Array] | None = None  # It is None if the part did not run.
    work_bytes: int = 0  # A size of the work block in which it ran.
    seconds: float = 0.0
    refusal: str = ""  # Why the engine refused the inputs. It is empty if they only did not fit in memory.


@dataclass(frozen=True, slots=True)
class Allocation:
    """A stretch of the work block that a run holds from one of its operators until another, both included."""

    nbytes: int
    first_step: int
    last_step: int


@dataclass(frozen=True, slots=True)
class Trace:
    """What a run of a part would do, worked out from shapes. Traces for any inputs list the same allocations."""

    allocations: Sequence[Allocation]
    outputs: Sequence[Known]
    is_complete: bool  # It is not where values decide a size, or where an operator takes memory that is not known.


class Steps(ABC):
    """One way to prepare a job. The driver calls `begin`, then `variant`, `optimise` and `measure` for each part."""

    error_type: ClassVar[type[TightropeError]] = PipelineError
    """What the user is given if the model cannot be prepared."""
    has_work_block: ClassVar[bool] = False
    """Whether runs take their memory from the capped block that `Backend.resize_work` sizes."""

    def __init__(self, job: Job, identity: str) -> None:
        self.job = job
        self.identity = identity

    def own_format(self) -> Part | None:
        """Give the whole model as one part if it is in the engine's own format, or None if it is ONNX."""
        return None

    def begin(self, model: ModelProto | None) -> None:  # noqa: B027
        """Forget any earlier attempt. `model` is the ONNX graph, without its weights."""

    @abstractmethod
    def variant(self, part: Part, arrays: Sequence[Array] | None, *, frugal: bool) -> Any:
        """Choose how to optimise the part, as a value whose `repr` changes whenever the files would.

        `arrays` are inputs on which edits can be checked. `frugal` means that an attempt has run out of memory.
        """

    @abstractmethod
    def optimise(
        self, part: Part, variant: Any, arrays: Sequence[Array] | None, folder: Path | None
    ) -> Mapping[str, Any]:
        """Write the part's files into `folder`, which is None for `cache: false`. Give JSON notes on opening them."""

    @abstractmethod
    def measure(self, optimised: OptimisedPart, feed: ProbeFeed | None) -> Measurement:
        """Open the part, run it if there is a feed, and close it. It may be called again with other feeds."""

    @abstractmethod
    def infer_types(self, model: ModelProto, inputs: Sequence[Known]) -> Mapping[str, Known] | None:
        """Work out the tensors of an ONNX graph from its inputs. Give None if it cannot take inputs of those shapes."""

    def trace(self, optimised: OptimisedPart, inputs: Sequence[Known]) -> Trace | None:
        """Work out a run without making it. Give None if the part refuses these shapes, or the engine cannot tell."""
        return None

    @abstractmethod
    def finish(self, facts: ModelFacts) -> ModelFacts:
        """Add what concerns the whole model: the engine's own memory, the precision that was obtained, and notes."""
