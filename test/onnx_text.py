"""Small models as ONNX text, written `inputs => outputs { nodes }`.

An input whose name is capitalised becomes a seeded constant, and a number or list among a node's
inputs becomes a constant too. Without `=> outputs`, every result that no node reads is an output.
"""

import ast
import re

import numpy as np
import onnx
from support import assert_close, run_exact

import kpad

DYNAMIC_SIZES = {"N": 3, "S": 5}
_LITERAL = re.compile(
    r"\[\[\[.*?\]\]\]|\[\[.*?\]\]|(?<!\w)\[.*?\]|(?<![\w.\[,])-?(?:\d[\w.+-]*|inf\b)"
)


def parse(text, opset=20, **constants):
    """`constants` gives the data of other names that the nodes read."""
    signature, body = text.split("{", 1)
    inputs, _, outputs = signature.partition("=>")

    def hold(match):
        number = np.array(ast.literal_eval(match[0].replace("inf", "1e999")))
        name = f"literal{len(constants)}"
        constants[name] = number.astype(np.float32 if number.dtype.kind == "f" else np.int64)
        return name

    body = re.sub(r"\([^()]*\)", lambda call: _LITERAL.sub(hold, call[0]), body)
    vendor = ', "com.microsoft" : 1' if "com.microsoft" in body else ""
    header = f'<ir_version: 10, opset_import: ["" : {opset}{vendor}]>'
    model = onnx.parser.parse_model(f"{header} main ({inputs}) => ({outputs}) {{{body}")
    graph = model.graph
    if not outputs:
        read = {name for node in graph.node for name in node.input}
        ends = (name for node in graph.node for name in node.output if name and name not in read)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in ends)
    for name, data in inputs_for(model, seed=1).items():
        if name[0].isupper():
            constants[name] = abs(data) + 0.5 if name == "Var" else data
            graph.input.remove(next(value for value in graph.input if value.name == name))
    for name, data in constants.items():
        graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(data), name))
    return onnx.shape_inference.infer_shapes(model, strict_mode=bool(outputs))


def inputs_for(model, seed=0, **sizes):
    """Floats around 0, integers from 1 to 3, and 8-bit integers over their whole range."""
    random, sizes = np.random.default_rng(seed), DYNAMIC_SIZES | sizes
    feeds = {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [sizes.get(dim.dim_param, dim.dim_value) for dim in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        data = {"f": 2 * random.normal(size=shape), "b": random.random(shape) < 0.5}
        whole = random.integers(*((0, 256) if dtype.itemsize == 1 else (1, 4)), shape)
        feeds[value.name] = np.asarray(data.get(dtype.kind, whole)).astype(dtype)
    return feeds


def check(model, *runs, target="cpu", padding="auto", tolerance=1e-5, reference=run_exact):
    """Compiles once, and compares each output for each run.

    A run gives dynamic sizes and inputs by name; the other inputs are seeded.
    """
    compiled = kpad.compile(model, target, padding=padding)
    names = {value.name for value in model.graph.input}
    for run in runs or [{}]:
        feeds = inputs_for(model, **{name: run[name] for name in run.keys() - names})
        feeds |= {name: np.asarray(run[name], feeds[name].dtype) for name in run.keys() & names}
        pairs = zip(compiled.run(None, feeds), reference(model, feeds), strict=True)
        for value, (actual, expected) in zip(model.graph.output, pairs, strict=True):
            try:
                assert_close([actual], [expected], tolerance)
            except AssertionError as failure:
                failure.add_note(f"in output '{value.name}', with {run}")
                raise
    return compiled
