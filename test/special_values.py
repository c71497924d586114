"""The values at which ops go wrong, and a way to try many ops on them in one model."""

import ml_dtypes
import numpy as np
from onnx_text import parse

import kpad

TYPES = {"float": np.float32, "double": np.float64, "bfloat16": ml_dtypes.bfloat16}


def numpy_type(name):
    return np.dtype(TYPES.get(name, name))


def is_float(name):
    return "int" not in name and name != "bool"


def special(name):
    """Zeros, ties, extremes and the edges of each function's range, with both signs."""
    if not is_float(name):
        limits = np.iinfo(name)
        small = [n for n in (0, 1, 2, 3, 7, 64, -1, -2, -3, -7) if n >= limits.min]
        return np.array([*small, limits.min, limits.min + 1, limits.max - 1, limits.max], name)
    limits = ml_dtypes.finfo(numpy_type(name))
    edges = [limits.smallest_subnormal, limits.tiny / 3, limits.tiny, limits.eps, limits.max]
    sizes = [0, 1e-20, 1e-4, 0.3, 0.5, 0.999, 1, 1.5, np.pi / 2, 2, 2.5, 3, 9, 20, 88.5, 95, 730]
    sizes = np.array([*sizes, 1e9, 1e20, *map(float, edges), np.inf])
    with np.errstate(over="ignore"):
        return np.array([*sizes, *-sizes, np.nan]).astype(numpy_type(name))


def run_each(calls, opset=24, **feeds):
    """The first result of each call, such as `Add(x, y)`. The first axis of a feed is dynamic."""
    names = {np.dtype(kind): name for name, kind in TYPES.items()}
    inputs = ", ".join(
        f"{names.get(x.dtype, x.dtype)}[{','.join(['?', *map(str, x.shape[1:])][: x.ndim])}] {name}"
        for name, x in feeds.items()
    )
    nodes = " ".join(f"result{number} = {call}" for number, call in enumerate(calls))
    compiled = kpad.compile(parse(f"{inputs} {{ {nodes} }}", opset), threads=1)
    return dict(zip(calls, compiled.run(None, feeds), strict=True))


def misfits(actual, exact, ulps=0, slack=0):
    """Where `actual` is not `exact` rounded. With no `ulps`, the signs of zeros count too."""
    exact = np.asarray(exact)
    assert actual.shape == exact.shape
    if actual.dtype.kind in "iub":
        return actual != exact
    limits = ml_dtypes.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        ours, theirs = actual.astype("f8"), exact.astype(actual.dtype).astype("f8")
        unit = np.maximum(abs(theirs) * float(limits.eps), float(limits.smallest_subnormal))
        is_near = np.isfinite(theirs) & (abs(ours - theirs) <= ulps * unit + slack)
    fits = (ours == theirs) | is_near
    fits &= ulps > 0 or np.signbit(ours) == np.signbit(theirs)
    return ~(fits | (np.isnan(ours) & np.isnan(theirs)))


def assert_all_fit(results, expectations, *operands):
    """`expectations` has the arguments of `misfits` for each call. Lists every call that fails."""
    failures = []
    for call, actual in results.items():
        exact = np.asarray(expectations[call][0])
        if (wrong := misfits(actual, *expectations[call])).any():
            inputs = [x[np.nonzero(wrong)[0][:6]][..., :6] for x in operands]
            failures.append(f"{call} {inputs}: {actual[wrong][:6]}, not {exact[wrong][:6]}")
    assert not failures, "\n".join(failures)
