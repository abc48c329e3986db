"""What an engine may offer to a decoder whose operators write the present into the buffer of the past."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence

from tightrope.runtime.backends.base import Caller, Model
from tightrope.schemas.values import Array


class InPlaceModel(Model):
    """A segment on the host whose outputs can be bound to its inputs. Any other model has its outputs copied back."""

    @abstractmethod
    def run_in_place(self, inputs: Sequence[Array], caller: Caller, shared: Mapping[int, int]) -> Sequence[Array]:
        """Run it, with each output in `shared` written into the input at that index. `caller` copies them all out."""
