"""The instructions that a warp runs together, on [warp, lane] arrays. From the PTX manual."""

import numpy as np
from gpu.emulator.arithmetic import TYPES, to_bits, typed

LANE = np.arange(32)
QUAD, IN_QUAD = LANE // 4, LANE % 4


def matrices(words, transposed):
    """ldmatrix. `words` has the four words of the row that each lane points at."""
    halves = words.astype(np.uint32).view(np.uint16).reshape(-1, 4, 8, 8)
    halves = np.ascontiguousarray(halves.swapaxes(2, 3)) if transposed else halves
    return list(halves.view(np.uint32).reshape(-1, 4, 32).swapaxes(0, 1).astype(np.uint64))


def multiply(is_tf32, left, right, sums):
    """mma.m16n8k8 or k16. As in the hardware, TF32 ignores 13 bits and the sum is truncated."""
    warps, per_word = len(sums[0]), 1 if is_tf32 else 2

    def elements(word):
        if is_tf32:
            return [typed(word >> 13 << 13, TYPES["f32"])]
        return [typed(word >> shift, TYPES["f16"]) for shift in (0, 16)]

    a, b = np.zeros((warps, 16, 8 * per_word)), np.zeros((warps, 8 * per_word, 8))
    for number, word in enumerate(left):
        for part, x in enumerate(elements(word)):
            a[:, QUAD + 8 * (number % 2), (IN_QUAD + 4 * (number // 2)) * per_word + part] = x
    for number, word in enumerate(right):
        for part, x in enumerate(elements(word)):
            b[:, (IN_QUAD + 4 * number) * per_word + part, QUAD] = x
    product, results = a @ b, []
    for number, word in enumerate(sums):
        exact = product[:, QUAD + 8 * (number // 2), 2 * IN_QUAD + number % 2]
        exact = exact + typed(word, TYPES["f32"])
        truncated = (exact.view(np.uint64) >> 29 << 29).view(np.float64)
        results.append(to_bits(truncated, TYPES["f32"]))
    return results
