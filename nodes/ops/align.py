"""The `align` op."""

from __future__ import annotations

from typing import Annotated, Self

import numpy as np
from pydantic import Field, FiniteFloat

from tightrope.nodes.base import Context, Contract, Op, expect
from tightrope.nodes.imaging.geometry import WARP_BYTES, warm_warp, warp
from tightrope.nodes.imaging.parameters import Colour, Size, resolve, rgb, sides
from tightrope.nodes.imaging.points import coordinates, expect_coordinates
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import ImageType, Type
from tightrope.schemas.values import Array, Image

_FIELDS = ("landmarks",)
# The eyes, the nose and the corners of the mouth, where ArcFace and most later face models expect them.
_FACE = ((38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), (41.5493, 92.3655), (70.7299, 92.2041))
_FACE_SIDE = 112


class Align(Op):
    """Move, turn and scale an image so that its landmarks lie as near as they can to a template's.

    `landmarks` is in pixels of the upright original: a list of points, or a record with `landmarks`.
    """

    size: Size = _FACE_SIDE
    """A side, `[height, width]`, or `{like: MODEL}` for the size that a model takes."""
    template: Annotated[tuple[tuple[FiniteFloat, FiniteFloat], ...], Field(min_length=2)] | None = None
    """Where each landmark goes in the result, as `[x, y]`. By default the usual five of a face, fitted to `size`."""
    fill: Colour = 0
    """The colour where the picture does not reach."""

    def bind(self, context: Context) -> Self:
        return self.model_copy(update={"size": resolve(self.size, context)})

    def warm(self) -> None:
        warm_warp()

    def contract(self, image: Type, landmarks: Type) -> Contract:
        expect(image, ImageType, "image")
        expect_coordinates(landmarks, "landmarks", _FIELDS, self._forms())
        return Contract(ImageType(*sides(self.size)), WARP_BYTES)

    def run(self, image: Image, landmarks: object) -> Image:
        template = self._template()
        points = image.frame.find(coordinates(landmarks, "landmarks", _FIELDS, (len(template),), self._forms()))
        # With points as complex numbers, a similarity is one multiplication and one addition: a least-squares line.
        found, wanted = (xy[:, 0] + 1j * xy[:, 1] for xy in (points, template))
        spread = found - found.mean()
        agreement = (spread.conj() * (wanted - wanted.mean())).sum()
        if abs(agreement) < 1e-6:
            raise InputError("cannot align: the landmarks, or the template's points, all lie in one place")
        factor = (abs(spread) ** 2).sum() / agreement
        offset = found.mean() - factor * wanted.mean()
        matrix = np.array(
            [[factor.real, -factor.imag, offset.real], [factor.imag, factor.real, offset.imag], [0, 0, 1]]
        )
        return warp(image, *sides(self.size), matrix, fill=rgb(self.fill))

    def _template(self) -> Array:
        if self.template:
            return np.array(self.template)
        height, width = sides(self.size)
        face: Array = (np.array(_FACE) - _FACE_SIDE / 2) * min(height, width) / _FACE_SIDE + (width / 2, height / 2)
        return face

    def _forms(self) -> str:
        return f"{len(self.template or _FACE)} points, or a record with `landmarks`"
