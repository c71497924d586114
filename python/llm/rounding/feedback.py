"""Rounds a matrix so that its products with sample rows change little.

The rotated steps of k are rounded in turn, those with the largest activations first. Each makes up
for the errors before it, as far as its activations go together with theirs. This is GPTQ, in the
form that needs only one Cholesky factor.
"""

import numpy as np

from kpad.base.weights import Array
from kpad.encodings.formats import GROUP, Rotated
from kpad.encodings.formats.rotation import rotate
from kpad.encodings.formats.scaled_integers import inverse_of
from kpad.llm.rounding.workers import Workers, cuts

_SPAN = 1024  # steps of k that make up for each other, which keeps the cost linear in k
# Correlations in a sample are partly chance. So each step's square grows by this share of itself
# for each step per row, and by a share of the median square for what the sample lacks.
_DOUBT, _FLOOR = 2.0, 0.01
_RESOLUTION = 1e-10  # A square below this share of the largest would be lost in a rotation.
_WEIGHTS_AT_ONCE = 1 << 16  # their temporaries stay in the cache
_SHORT_RUN = 16  # steps that pass their errors on one by one


def round_matrix(matrix: Array, rows: Array, format: Rotated, workers: Workers) -> Array:
    """The records of f32[n, k], which multiplies f32[count, k]. k is whole records."""
    columns, steps = len(matrix), format.k_unit
    records = np.empty((columns, matrix.shape[1] // steps), format.record)

    def round_span(span: slice) -> None:
        order, feedback, costs = _factor(rows[:, span], steps)
        weights = np.empty((len(order), columns), np.float32)
        scales = np.empty((len(order) // steps, 1, columns), np.float32)
        factors = np.empty((len(scales), steps // GROUP, columns), np.float32)
        places = [
            (number, slice(number * steps, (number + 1) * steps), part)
            for part in cuts(columns, _WEIGHTS_AT_ONCE // steps)
            for number in range(len(scales))
        ]
        for number, own, part in places:
            weights[own, part] = rotated = rotate(_transposed(matrix[part, span][:, own]))
            scales[number, 0, part], factors[number, :, part] = format.fit(rotated, costs[own])
        sizes = (scales * factors).reshape(-1, columns)
        weights[order] = _round(weights[order], sizes, order // GROUP, feedback, format.middle)
        for number, own, part in places:
            fields = weights[own, part], scales[number, 0, part], factors[number, :, part]
            records[part, span.start // steps + number] = format.records(*fields)

    workers.each(round_span, cuts(matrix.shape[1], _SPAN, steps))
    return records


def _factor(rows: Array, record: int) -> tuple[Array, Array, Array]:
    """The order of the rotated steps, what each takes of each earlier error, and its own cost."""
    count, steps = rows.shape
    moments = (rows.T @ rows).astype(np.float64)
    if not np.isfinite(moments).all():  # then every step counts alike
        moments[:] = 0
    squares = moments.diagonal().copy()
    floor = _FLOOR * (np.median(squares) or squares.mean() or 1) + _RESOLUTION * squares.max()
    moments[np.diag_indices(steps)] += squares * (_DOUBT * steps / max(count, 1)) + floor
    for _ in range(2):
        moments = _transposed(np.concatenate([*map(rotate, np.split(moments, steps // record))]))
    backwards = np.argsort(moments.diagonal(), kind="stable")
    moments = moments[backwards].take(backwards, axis=1)
    lower = np.linalg.cholesky(moments.T)  # which LAPACK need not transpose
    pivots, costs = lower.diagonal(), np.empty(steps, np.float32)
    costs[backwards] = (pivots / pivots.max()) ** 2
    return backwards[::-1], _transposed((lower / pivots).astype(np.float32)[::-1, ::-1]), costs


def _round(weights: Array, sizes: Array, groups: Array, feedback: Array, middle: int) -> Array:
    """The levels of f32[k, n], whose steps are in the order of their turns. It is overwritten."""
    errors, levels, inverses = weights, weights.copy(), inverse_of(sizes)
    # Until a step's turn, its row of `levels` holds the value to aim at.
    for run in range(0, len(weights), _SHORT_RUN):
        stop = run + _SHORT_RUN
        for step in range(run, stop):
            row, group = levels[step], groups[step]
            row += feedback[step, run:step] @ errors[run:step]
            row *= inverses[group]
            errors[step] -= np.rint(row, out=row).clip(-middle, middle - 1, out=row) * sizes[group]
        # Each aligned block of a power of two passes its errors to the next, in one product.
        size = stop & -stop
        done, following = slice(stop - size, stop), slice(stop, stop + size)
        levels[following] += feedback[following, done] @ errors[done]
    return levels


def _transposed(matrix: Array) -> Array:
    """In strips, which is several times quicker than NumPy's own copy."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for rows in cuts(len(matrix), 32):
        result[:, rows] = matrix[rows].T
    return result
