"""Colour spaces that a file names by number (ITU-T H.273: `nclx` in HEIC and AVIF, `cICP` in PNG), to sRGB.

High dynamic range is shown as a screen without it shows it. Diffuse white, at 203 cd/m2 (ITU-R BT.2408), is scaled to
1, and what is brighter than three quarters of that is compressed smoothly instead of being clipped.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from tightrope.schemas.values import Array

_WHITE_NITS = 203
_KNEE = 0.75
_PIXELS_AT_ONCE = 8192  # Their temporaries take about half a MiB.
_LINEAR_LEVELS = 1 << 14  # Enough for the darkest steps of sRGB.

_BT709, _SRGB, _PQ, _HLG = 1, 13, 16, 18
_ADOBE = -1  # H.273 has no number for Adobe RGB, which cameras name in EXIF.
_UNSPECIFIED = (0, 2)
# Video cameras' curve. Browsers and photo viewers show a still that names it as sRGB.
_CAMERA_CURVES = (1, 6, 7, 11, 12, 14, 15)

_D65 = (0.3127, 0.3290)
_P3 = ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060))
_SMPTE_170 = ((0.630, 0.340), (0.310, 0.595), (0.155, 0.070))
# The chromaticities of red, green and blue. Whatever a space's own white is, it is shown as the screen's.
_PRIMARIES = {
    _BT709: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),
    4: ((0.670, 0.330), (0.210, 0.710), (0.140, 0.080)),
    5: ((0.640, 0.330), (0.290, 0.600), (0.150, 0.060)),
    6: _SMPTE_170,
    7: _SMPTE_170,
    8: ((0.681, 0.319), (0.243, 0.692), (0.145, 0.049)),
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    11: _P3,
    12: _P3,
    22: ((0.630, 0.340), (0.295, 0.605), (0.155, 0.077)),
    _ADOBE: ((0.640, 0.330), (0.210, 0.710), (0.150, 0.060)),
}


def _from_srgb(signal: Array) -> Array:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _from_pq(signal: Array) -> Array:
    root = signal ** (1 / 78.84375)
    nits: Array = 10_000 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    return nits / _WHITE_NITS


def _from_hlg(signal: Array) -> Array:
    """Give the light in the scene, from 0 to 1. What a screen makes of it depends on all three channels."""
    return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)


_TO_LINEAR: dict[int, Callable[[Array], Array]] = {
    4: lambda signal: signal**2.2,
    5: lambda signal: signal**2.8,
    8: lambda signal: signal,
    _SRGB: _from_srgb,
    _PQ: _from_pq,
    17: lambda signal: signal**2.6,
    _HLG: _from_hlg,
    _ADOBE: lambda signal: signal ** (563 / 256),
}


@dataclass(frozen=True, slots=True)
class CodedColours:
    """A colour space, by the numbers of its primaries and of its transfer curve."""

    primaries: int
    transfer: int

    @classmethod
    def from_numbers(cls, primaries: int, transfer: int) -> CodedColours:
        """Give the space that a viewer takes these numbers for. What they leave unspecified is as in sRGB."""
        is_like_srgb = transfer in _UNSPECIFIED or transfer in _CAMERA_CURVES
        return cls(_BT709 if primaries in _UNSPECIFIED else primaries, _SRGB if is_like_srgb else transfer)

    @property
    def is_known(self) -> bool:
        return self.primaries in _PRIMARIES and self.transfer in _TO_LINEAR

    @property
    def is_high_range(self) -> bool:
        return self.transfer in (_PQ, _HLG)

    def convert(self, pixels: Array) -> None:
        """Change contiguous 8-bit RGB pixels from this space to sRGB, in place."""
        to_linear, encoded = _linear_levels(self.transfer), _srgb_levels()
        to_xyz = _to_xyz(self.primaries)
        to_srgb = (np.linalg.inv(_to_xyz(_BT709)) @ to_xyz).astype(np.float32)
        luminance = to_xyz[1].astype(np.float32)
        flat = pixels.reshape(-1, 3)
        for start in range(0, len(flat), _PIXELS_AT_ONCE):
            part = flat[start : start + _PIXELS_AT_ONCE].T
            light = to_linear.take(part)
            if self.transfer == _HLG:  # As on the reference screen of 1000 cd/m2.
                light *= (1000 / _WHITE_NITS) * _mix(luminance, light) ** 0.2
            light = np.stack([_mix(weights, light) for weights in to_srgb])
            if self.is_high_range:
                _compress_highlights(light)
            light.clip(0, 1, out=light)
            part[:] = encoded.take((light * (_LINEAR_LEVELS - 1) + 0.5).astype(np.uint16))


SRGB = CodedColours(_BT709, _SRGB)
ADOBE_RGB = CodedColours(_ADOBE, _ADOBE)


def _mix(weights: Array, channels: Array) -> Array:
    """Give a weighted sum of three channels. A matrix product would start the BLAS library, with buffers of its own."""
    mixed: Array = weights[0] * channels[0] + weights[1] * channels[1] + weights[2] * channels[2]
    return mixed


def _compress_highlights(light: Array) -> None:
    """Bring all light below 1. A pixel's channels are scaled together, which keeps its hue."""
    excess = np.maximum(light.max(axis=0) - _KNEE, 0)
    room = 1 - _KNEE
    light *= (_KNEE + room * excess / (room + excess)) / (_KNEE + excess)


def _to_xyz(primaries: int) -> Array:
    corners = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*_PRIMARIES[primaries], _D65)]).T
    matrix: Array = corners[:, :3] * np.linalg.solve(corners[:, :3], corners[:, 3])
    return matrix


@cache
def _linear_levels(transfer: int) -> Array:
    return _TO_LINEAR[transfer](np.arange(256) / 255).astype(np.float32)


@cache
def _srgb_levels() -> Array:
    """Give the 8-bit sRGB level that is nearest to each level of linear light."""
    halfway = _from_srgb((np.arange(255) + 0.5) / 255)
    return np.searchsorted(halfway, np.linspace(0, 1, _LINEAR_LEVELS)).astype(np.uint8)
