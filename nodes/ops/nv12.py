"""The `nv12` op."""

from __future__ import annotations

import numpy as np

from tightrope.nodes.base import Contract, Mismatch, Op, expect
from tightrope.nodes.tensors import NUMPY_BYTES
from tightrope.schemas.types import ImageType, RecordType, TensorType, Type
from tightrope.schemas.values import Image, Record


class Nv12(Op):
    """Make the planes that an NV12 model takes, in BT.601's video range: `y` [1, h, w, 1] and `uv` [1, h/2, w/2, 2]."""

    def warm(self) -> None:
        import cv2  # noqa: F401

    def contract(self, image: Type) -> Contract:
        given = expect(image, ImageType)
        height, width = given.height, given.width
        if (height or 0) % 2 or (width or 0) % 2:
            raise Mismatch("needs an image whose sides are even", advice="resize it with `multiple: 2`")
        y = TensorType("uint8", (1, height, width, 1))
        uv = TensorType("uint8", (1, height and height // 2, width and width // 2, 2))
        return Contract(RecordType({"y": y, "uv": uv}), given.nbytes // 2 + NUMPY_BYTES)

    def run(self, image: Image) -> Record:
        import cv2

        self.contract(image.type)
        height, width, _ = image.pixels.shape
        planar = cv2.cvtColor(image.pixels, cv2.COLOR_RGB2YUV_I420)
        u, v = planar[height:].reshape(2, 1, height // 2, width // 2)
        return Record(y=planar[:height].reshape(1, height, width, 1).copy(), uv=np.stack([u, v], axis=-1))
