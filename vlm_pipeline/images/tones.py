"""Samples of more than 8 bits, and HDR signals, as 8-bit sRGB."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.images import Rgb

PQ, HLG = 16, 18  # CICP's transfer characteristics
REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
_KNEE = 0.75  # of white; highlights are compressed from here on
_NARROW_TOP, _NARROW_SPAN = 1 / 4, 1 / 16  # of the range
_FEW_LEVELS = 4
_SAMPLED, _BAND_ROWS = 1 << 18, 256
# To BT.709's primaries, by CICP's code: BT.2020, and Display P3.
_TO_SRGB = {
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    12: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],
}


def to_eight_bits(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Data that fills little of its range is stretched, as scientific viewers do. A few hot pixels do not count."""
    is_sixteen, is_float = values.dtype.kind == "u" and values.itemsize == 2, values.dtype.kind == "f"
    values = values if is_sixteen else np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low, high = min(float(values.min()), 0.0), float(values.max())
    # Other samples declare no range: take the first usual one that holds them, or else their own.
    usual = (65535,) if is_sixteen else (1, 255, 65535) if is_float else (255, 65535)
    high = next((ceiling for ceiling in usual if high <= ceiling), high)
    dark, light = map(float, np.quantile(values.ravel()[:: values.size // _SAMPLED | 1], (0.001, 0.999)))
    if dark == light:  # a few marks on a plain ground
        dark, light = float(values.min()), float(values.max())
    is_flat = light - dark <= (0 if is_float else _FEW_LEVELS)
    if not is_flat and (light - low < _NARROW_TOP * (high - low) or light - dark < _NARROW_SPAN * (high - low)):
        low, high = dark, light
    elif is_sixteen:
        return np.asarray(values >> 8, np.uint8)
    return np.asarray(np.rint((values - np.float32(low)) * np.float32(255 / (high - low))).clip(0, 255), np.uint8)


def tone_mapped(signal: Rgb, transfer: int, primaries: int) -> Rgb:
    """Each pixel's channels are dimmed together, so that hues stay."""
    light = _relative_light(np.arange(256) / 255, transfer).astype(np.float32)
    matrix = np.array(_TO_SRGB.get(primaries, np.eye(3)), np.float32).T
    levels = np.arange(4096) / 4095
    encoded = np.rint(255 * np.where(levels > 0.0031308, 1.055 * levels ** (1 / 2.4) - 0.055, 12.92 * levels))
    result = np.empty_like(signal)
    for top in range(0, len(signal), _BAND_ROWS):
        linear = (light[signal[top : top + _BAND_ROWS]] @ matrix).clip(0)
        peak = linear.max(axis=2, keepdims=True).clip(_KNEE)
        dimmed = _KNEE + (1 - _KNEE) * (peak - _KNEE) / (peak + 1 - 2 * _KNEE)
        result[top : top + _BAND_ROWS] = encoded[(linear * (4095 * dimmed / peak) + 0.5).astype(np.uint16)]
    return result


def _relative_light(signal: NDArray[np.float64], transfer: int) -> NDArray[np.float64]:
    """ITU-R BT.2100's curves, with reference white at 1."""
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        nits = 10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    else:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        nits = 1000 * scene**1.2
    return np.asarray(nits / REFERENCE_WHITE_NITS)
