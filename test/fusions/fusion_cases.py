"""Small models as ONNX text, and the checks that every rule's cases go through.

A model is written `inputs => outputs { nodes }`. An input whose name is capitalised becomes a
seeded constant, and a number or list among a node's inputs becomes a constant too.
"""

import logging
import re
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir
import onnxruntime

from kpad.frontend import read_model
from kpad.fusions import optimize

DYNAMIC_SIZES = {"N": 3, "S": 5}
_LITERAL = re.compile(r"\[\[.*?\]\]+|\[.*?\]|(?<![\w.])-?(?:\d[\w.+-]*|inf\b)")


@dataclass(frozen=True)
class Fires:
    """The rule fires on the model, and leaves these ops in any order."""

    rule: str
    name: str
    text: str
    ops: str
    opset: int = 20


@dataclass(frozen=True)
class Stays:
    """The rule does not fire. If its pattern matches, `reason` is part of why it declines."""

    rule: str
    name: str
    text: str
    reason: str = ""
    opset: int = 20


def parse(text, opset=20):
    signature, body = text.split("{", 1)
    inputs, outputs = signature.split("=>")
    literals = []

    def hold(match):
        number = np.array(eval(match[0], {"inf": np.inf}))
        number = number.astype(np.float32 if number.dtype.kind == "f" else np.int64)
        literals.append(onnx.numpy_helper.from_array(number, f"literal{len(literals)}"))
        return literals[-1].name

    body = re.sub(r"\([^()]*\)", lambda call: _LITERAL.sub(hold, call[0]), body)
    header = f'<ir_version: 10, opset_import: ["" : {opset}]>'
    model = onnx.parser.parse_model(f"{header} main ({inputs}) => ({outputs}) {{{body}")
    model.graph.initializer.extend(literals)
    for name, data in inputs_for(model, seed=1).items():
        if name[0].isupper():
            data = np.asarray(abs(data) + 0.5) if name == "Var" else data
            model.graph.initializer.append(onnx.numpy_helper.from_array(data, name))
            model.graph.input.remove(next(x for x in model.graph.input if x.name == name))
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def inputs_for(model, seed=0):
    random = np.random.default_rng(seed)
    feeds = {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [DYNAMIC_SIZES.get(dim.dim_param, dim.dim_value) for dim in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        data = {"f": 2 * random.normal(size=shape), "b": random.random(shape) < 0.5}
        feeds[value.name] = np.asarray(data.get(dtype.kind, random.integers(1, 4, shape)), dtype)
    return feeds


def run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def optimized(before, feeds=None):
    """(the fused model, what fired), once it is shown to be valid and to give the same results."""
    model = read_model(before)
    fired = optimize(model)
    after = onnx_ir.to_proto(model)
    onnx.checker.check_model(after, full_check=True)
    for side in ("input", "output"):
        names = [[value.name for value in getattr(m.graph, side)] for m in (before, after)]
        assert names[0] == names[1]
    feeds = feeds or inputs_for(before)
    for actual, expected in zip(run(after, feeds), run(before, feeds), strict=True):
        scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-6 * scale, strict=True)
    return after, fired


def check(case, caplog):
    before = parse(case.text, case.opset)
    with caplog.at_level(logging.DEBUG, "kpad.fusions"):
        after, fired = optimized(before)
    reasons = [line for line in caplog.messages if line.startswith(f"{case.rule} declined")]
    if isinstance(case, Stays):
        assert not fired[case.rule]
        assert any(case.reason in line for line in reasons) if case.reason else not reasons, reasons
    else:
        assert fired[case.rule], reasons
        assert sorted(node.op_type for node in after.graph.node) == sorted(case.ops.split())


def with_each_intermediate_returned(model):
    for value in model.graph.value_info:
        variant = onnx.ModelProto.FromString(model.SerializeToString())
        variant.graph.output.append(value)
        yield variant


def with_each_constant_overridden(model):
    """(model, feeds) for each float constant, made a default that the caller then replaces."""
    resize_scales = {x for n in model.graph.node if n.op_type == "Resize" for x in n.input[1:]}
    for tensor in model.graph.initializer:
        data = onnx.numpy_helper.to_array(tensor)
        if data.dtype.kind == "f" and tensor.name not in resize_scales:
            variant = onnx.ModelProto.FromString(model.SerializeToString())
            value = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, data.shape)
            variant.graph.input.append(value)
            yield variant, inputs_for(model) | {tensor.name: np.asarray(data + 1, data.dtype)}
