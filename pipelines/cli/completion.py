"""What the shell offers for a command's arguments, going by the names that they have in its help."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, get_args

import click

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


def with_completion(command: click.Command) -> click.Command:
    """Give the parameters of a command the types that let a shell complete them."""
    for parameter in command.params:
        kind = (parameter.metavar or "").strip("[].")
        if parameter.name == "precision":
            parameter.type = _Completed(_precisions)
        elif parameter.type is click.STRING and kind in ("PIPELINE", "MODEL|BUILTIN"):
            parameter.type = _Completed(_builtins)
        elif parameter.type is click.STRING and kind in ("INPUT", "FILE", "MODEL"):
            parameter.type = _Completed(tuple)
    return command


class _Completed(click.types.StringParamType):
    """A type that takes any text. It offers the names that fit, or else files: bash's script cannot show both."""

    def __init__(self, names: Callable[[], Iterable[str]]) -> None:
        self._names = names

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        from glob import escape, iglob

        from click.shell_completion import CompletionItem

        names = [name for name in self._names() if name.startswith(incomplete)]
        if not names:
            return [CompletionItem(incomplete, type="file")]
        if self._names is _builtins:
            names += sorted(iglob(f"{escape(incomplete)}*.y*ml"))  # noqa: PTH207
        return [CompletionItem(name) for name in names]


def _builtins() -> Iterable[str]:
    from tightrope.loading.files import builtins

    return builtins()


def _precisions() -> tuple[Any, ...]:
    from tightrope.schemas.spec import Precision

    return get_args(Precision)
