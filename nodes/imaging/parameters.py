"""The kinds of parameter that several image ops take."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveInt, ValidationError, WrapValidator

from tightrope.nodes.base import Context, UnknownModel


def one_of(forms: str) -> WrapValidator:
    """Make a validator that gives one message for a parameter with several forms, and not one for each."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {forms}") from None

    return WrapValidator(validate)


class Like(BaseModel):
    """A size that is given as the height and width of a model's image input."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    like: str


Sides = Annotated[PositiveInt | tuple[PositiveInt, PositiveInt], one_of("a positive whole number or [height, width]")]
Size = Annotated[
    PositiveInt | tuple[PositiveInt, PositiveInt] | Like,
    one_of("a positive whole number, [height, width] or {like: MODEL}"),
]


def sides(size: int | tuple[int, int] | Like) -> tuple[int, int]:
    """Turn a `size` parameter into a height and a width. `{like: MODEL}` must have been resolved."""
    if isinstance(size, Like):
        raise ValueError(f"the size of model {size.like!r} is not known until the op is bound")
    return (size, size) if isinstance(size, int) else size


def resolve(size: int | tuple[int, int] | Like, context: Context) -> tuple[int, int]:
    """Turn a `size` parameter into a height and a width, looking at the model that it may name."""
    if not isinstance(size, Like):
        return sides(size)
    if size.like not in context.models:
        raise UnknownModel(size.like, context.models)
    inputs = context.models[size.like].inputs
    # Rank 4 first, so that a mask [1, height, width] is not taken for the image.
    shapes = sorted((tensor.shape for tensor in inputs.values() if tensor.shape), key=len, reverse=True)
    for shape in (shape[-3:] for shape in shapes if len(shape) in (3, 4)):
        if shape[0] in (1, 3) or shape[2] in (1, 3):
            height, width = shape[1:] if shape[0] == 3 or shape[2] not in (1, 3) else shape[:2]
            if height and width:
                return height, width
            break
    takes = ", ".join(f"{name}: {tensor}" for name, tensor in inputs.items())
    raise ValueError(f"model {size.like!r} fixes no image size (it takes {takes}); give `size: [height, width]`")


def rgb(colour: int | tuple[int, int, int] | str) -> tuple[int, int, int]:
    """Turn a grey level, a name or three levels into red, green and blue."""
    if isinstance(colour, str):
        from PIL import ImageColor

        red, green, blue = ImageColor.getrgb(colour)[:3]
        return red, green, blue
    return (colour, colour, colour) if isinstance(colour, int) else colour


def _known(name: str) -> str:
    rgb(name)
    return name


Level = Annotated[int, Field(ge=0, le=255)]
AnyColour = Level | tuple[Level, Level, Level] | Annotated[str, AfterValidator(_known)]
COLOUR_FORMS = 'a grey level from 0 to 255, [red, green, blue], a name such as white, or "#rrggbb"'
Colour = Annotated[AnyColour, one_of(COLOUR_FORMS)]
