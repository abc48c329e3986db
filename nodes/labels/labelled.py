"""The base class of the ops whose results name classes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, GetPydanticSchema, NonNegativeInt

from tightrope.nodes.base import Context, Mismatch, Op
from tightrope.nodes.labels.files import names_in_metadata, read_labels
from tightrope.nodes.labels.names import Names


def _file_or_names(given: Any) -> Any:
    if isinstance(given, list | tuple):
        return tuple(str(name) if type(name) in (int, float) else name for name in given)
    return str(given) if isinstance(given, Path) else given


# A pipeline gives a file or a list. Binding the op replaces that with the `Names` themselves.
FileOrNames = Annotated[
    str | tuple[str, ...] | Names | None,
    GetPydanticSchema(lambda _, schema_of: schema_of(str | tuple[str, ...] | None)),
    BeforeValidator(_file_or_names),
]


class Labelled(Op):
    """An op whose results name classes."""

    labels: FileOrNames = None
    """The classes' names: a list, or [a file](pipeline-file.md#label-files). By default the model's own, where it has
    one for each class; else the index as text."""
    skip_labels: NonNegativeInt = 0
    """Leave out this many names at the start, such as a "background" that the model does not score."""

    def bind(self, context: Context) -> Self:
        if isinstance(self.labels, str):
            names = read_labels(context.find(self.labels), context.require_room)
        elif self.labels is None and context.upstream and context.upstream.labels:
            names = Names.of(context.upstream.labels)
        elif self.labels is None and context.upstream:
            names = names_in_metadata(context.upstream.metadata, context.require_room)
        else:
            return self.model_copy(update={"labels": self.known_names})
        return self.model_copy(update={"labels": names[self.skip_labels :] if self.skip_labels else names})

    @property
    def known_names(self) -> Names:
        """The names that the op has so far. Until it is bound, those are only the ones that were given as a list."""
        if isinstance(self.labels, tuple):
            return Names.of(self.labels[self.skip_labels :], "`labels`")
        return self.labels if isinstance(self.labels, Names) else Names.of(())

    def names_of(self, classes: int) -> Sequence[str]:
        """Give one name for each class, or none. Raises Mismatch if the pipeline gives another number of them."""
        names = self.known_names
        if len(names) == classes:
            return names
        if names.source is None:
            return ()  # The model's own names describe some other tensor than this one.
        # A blank is a class without a name, or only spacing, or a gap in the file's numbers. The count tells which.
        written = names.without_blanks
        if len(written) == classes:
            return written
        advice = "give one for each class"
        if classes + 1 in (len(names), len(written)):
            first = repr(names[0]) if names[0] else "which is blank"
            advice += f", or set `skip_labels: {self.skip_labels + 1}` to leave out the first, {first}"
        raise Mismatch(
            f"the model scores {classes} classes", instead=f"but {names.source} has {len(written)} names", advice=advice
        )


def label_of(index: int, names: Sequence[str]) -> str:
    """Give a class's name, or else its index as text."""
    return (names[index] if names else "") or str(index)
