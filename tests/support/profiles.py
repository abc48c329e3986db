"""Small ICC profiles, built from the numbers that define each colour space."""

import itertools
import struct

from PIL.PngImagePlugin import PngInfo

D50 = (0.9642, 1, 0.8249)


def fixed(*numbers):
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


def gamma(exponent):
    return b"para\0\0\0\0\0\0\0\0" + fixed(exponent)


SRGB_CURVE = b"para\0\0\0\0\0\3\0\0" + fixed(2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)


def profile(space, tags, kind=b"mntr", connection=b"XYZ "):
    tags = {b"wtpt": b"XYZ \0\0\0\0" + fixed(*D50), **tags}
    start, table, data = 132 + 12 * len(tags), b"", b""
    for name, content in tags.items():
        table += struct.pack(">4sII", name, start + len(data), len(content))
        data += content + bytes(-len(content) % 4)
    header = struct.pack(">I4xI4s4s4s12x4s28x", start + len(data), 0x02400000, kind, space, connection, b"acsp")
    return (header + fixed(*D50)).ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + data


def rgb(corners, curve, **more):
    tags = {name.encode(): content for name, content in more.items()}
    for channel, corner in zip((b"r", b"g", b"b"), corners, strict=True):
        tags |= {channel + b"XYZ": b"XYZ \0\0\0\0" + fixed(*corner), channel + b"TRC": curve}
    return profile(b"RGB ", tags)


P3_CORNERS = [(0.51512, 0.24120, -0.00105), (0.29198, 0.69225, 0.04189), (0.15710, 0.06657, 0.78407)]
DISPLAY_P3 = rgb(P3_CORNERS, SRGB_CURVE)
ADOBE_RGB = rgb([(0.60974, 0.31111, 0.01947), (0.20528, 0.62567, 0.06087), (0.14919, 0.06322, 0.74457)], gamma(2.19922))
LINEAR_GREY = profile(b"GRAY", {b"kTRC": gamma(1)})


def press(grid=2):
    """A CMYK press whose coloured inks do nothing, and whose black takes lightness from 100 down to 0."""
    cells = itertools.product(range(grid), repeat=4)
    table = b"".join(struct.pack(">3H", round(0xFF00 * (1 - cell[3] / (grid - 1))), 0x8000, 0x8000) for cell in cells)
    line = struct.pack(">2H", 0, 0xFFFF)
    head = b"mft2\0\0\0\0" + bytes([4, 3, grid, 0]) + fixed(1, 0, 0, 0, 1, 0, 0, 0, 1) + struct.pack(">2H", 2, 2)
    return profile(b"CMYK", {b"A2B0": head + 4 * line + table + 3 * line}, b"prtr", b"Lab ")


def cicp_chunk(primaries, transfer):
    chunks = PngInfo()
    chunks.add(b"cICP", bytes([primaries, transfer, 0, 1]))
    return chunks
