"""Rounds weights to integers with one scale for each group along k."""

import os
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np

from kpad.errors import Error
from kpad.weights import Array

GROUP = 32  # steps of k that share a scale
WORD = 4  # steps of k that one lane of a dot-product instruction takes
ROW_GROUP_BYTES = GROUP + 8  # of activations: the codes, an f32 scale, and an i32 correction

_GROUPS_AT_ONCE = 32  # so that the temporaries stay in the cache
# The code that a group's largest magnitude is tried at, as a share of the lowest code.
_REACHES = {8: (127 / 128,), 4: (0.93, 1.0, 1.09)}


def block_bytes(bits: int, panel: int) -> int:
    """A group of a panel: [word, column, byte] codes, and then a bf16 scale for each column."""
    return panel * (GROUP * bits // 8 + 2)


def quantize(groups: Array, bits: int) -> Array:
    """[count, GROUP, panel] floats to [count, block_bytes] bytes."""
    blocks = np.empty((len(groups), block_bytes(bits, groups.shape[-1])), np.uint8)

    def fill(start: int) -> None:
        part = slice(start, start + _GROUPS_AT_ONCE)
        blocks[part] = _to_blocks(*_fit(groups[part], bits), bits)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(fill, range(0, len(groups), _GROUPS_AT_ONCE)))
    return blocks.view(np.int8)


def dequantize(blocks: Array, bits: int, panel: int) -> Array:
    codes = blocks[:, : -2 * panel].view(np.uint8).reshape(len(blocks), -1, 1, panel, WORD)
    if bits == 4:
        codes = np.concatenate([codes & 15, codes >> 4], axis=2)
    steps = np.moveaxis(codes, -1, -2).reshape(len(blocks), GROUP, panel).astype(np.float32)
    scales = blocks[:, -2 * panel :].copy().view(ml_dtypes.bfloat16).astype(np.float32)
    values: Array = (steps - (1 << bits - 1)) * scales[:, None]
    return values


def _fit(groups: Array, bits: int) -> tuple[Array, Array]:
    """Tries a few scales, refits each by least squares, and keeps the best of each group."""
    lowest, highest, half = groups.min(axis=1), groups.max(axis=1), 1 << bits - 1
    extreme = np.where(highest > -lowest, highest, lowest)
    if not np.isfinite(extreme).all():
        raise Error("a weight is NaN or infinite, and cannot be quantized")

    def codes_for(scales: Array) -> Array:
        inverse = np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) > 1e-37)
        codes = groups * inverse[:, None]
        clipped: Array = np.clip(np.rint(codes, out=codes), -half, half - 1, out=codes)
        return clipped

    best, best_gain = extreme / np.float32(-half * _REACHES[bits][0]), np.zeros_like(extreme)
    for reach in _REACHES[bits] if bits == 4 else ():
        codes = codes_for(extreme / np.float32(-half * reach))
        overlap = np.einsum("gkc,gkc->gc", codes, groups)
        scales = overlap / np.maximum(np.einsum("gkc,gkc->gc", codes, codes), 1)
        best = np.where(scales * overlap > best_gain, scales, best)
        best_gain = np.maximum(best_gain, scales * overlap)
    stored = best.astype(ml_dtypes.bfloat16)
    return (codes_for(stored.astype(np.float32)) + half).astype(np.uint8), stored


def _to_blocks(codes: Array, scales: Array, bits: int) -> Array:
    count, _, panel = codes.shape
    words = codes.reshape(count, -1, WORD, panel)
    if bits == 4:  # two words share their bytes
        words = words[:, ::2] | words[:, 1::2] << 4
    return np.hstack([words.swapaxes(2, 3).reshape(count, -1), scales.view(np.uint8)])
