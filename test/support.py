"""Compiles small models and compares them with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

import kpad
from kpad.options import Options
from kpad.pipelines.driver import read_and_lower
from kpad.targets import find_target

INTEGER_PRODUCTS = {"MatMulInteger", "QLinearMatMul", "ConvInteger", "QLinearConv"}
needs_device = pytest.mark.needs_device


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def run_exact(model, feeds):
    """ONNX Runtime's products of uint8 and int8 saturate on a CPU without VNNI."""
    if {node.op_type for node in model.graph.node} & INTEGER_PRODUCTS:
        return ReferenceEvaluator(model).run(None, feeds)
    return run_onnxruntime(model, feeds)


def seeded_feeds(model, sizes=None, seed=0):
    """Values for the inputs without a default. A dynamic dim is 5 unless `sizes` names it."""
    random = np.random.default_rng(seed)
    defaults = {tensor.name for tensor in model.graph.initializer}
    feeds = {}
    for value in model.graph.input:
        kind = value.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        shape = [
            dim.dim_value if dim.HasField("dim_value") else (sizes or {}).get(dim.dim_param, 5)
            for dim in kind.shape.dim
        ]
        if value.name not in defaults:
            whole = dtype.kind in "iub"
            numbers = random.integers(0, 2, shape) if whole else random.standard_normal(shape)
            feeds[value.name] = np.asarray(numbers).astype(dtype)
    return feeds


def assert_close(actual, expected, tolerance=1e-4):
    """Floats may differ by `tolerance` times the largest finite value that is expected."""
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind in "iub":
            np.testing.assert_array_equal(ours, theirs)
        else:
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
            largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * largest)


def assert_matches_onnxruntime(model, feeds=None, *, padding="auto", target="cpu", tolerance=1e-4):
    """Returns the compiled model."""
    feeds = seeded_feeds(model) if feeds is None else feeds
    compiled = kpad.compile(model, target, padding=padding)
    assert_close(compiled.run(None, feeds), run_onnxruntime(model, feeds), tolerance)
    return compiled


def count_dispatches(model):
    """Kernels, copies and fills in IREE's own schedule for the model."""
    from kpad.handoff.workarounds.flags import flags_for
    from kpad.handoff.workarounds.kernel_bodies import take_bodies
    from kpad.ir.tools import bytecode_of, run_iree_compile
    from kpad.passes.base import Compilation
    from kpad.pipelines.named import passes_for

    lowered = read_and_lower(model)
    module, compilation = lowered.module.operation, Compilation(lowered.weights)
    with module.context, module.location:
        for step in passes_for(Options()):
            step.run(module, compilation)
        take_bodies(module)
    flags = [*flags_for(find_target("cpu")), "--compile-to=stream", "--mlir-disable-threading"]
    text = run_iree_compile(bytecode_of(module), flags).decode()
    entry = text[text.index("util.func public @main(") :].split("\n  }\n")[0]
    return sum(entry.count(f"stream.cmd.{kind} ") for kind in ("dispatch", "copy", "fill"))
