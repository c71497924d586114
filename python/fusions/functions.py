"""The fused ops. Each is an ONNX function of standard ops, so any runtime can run it."""

import onnx
import onnx_ir as ir

DOMAIN = "kpad"

_NORMALIZE_TOTAL = """
    y = LayerNormalization <axis: int = @axis, epsilon: float = @epsilon,
                            stash_type: int = @stash_type> (total, scale, shift)
"""

_DEFINITIONS = {
    "BiasGelu": """<approximate> (x, bias) => (y) {
        total = Add(x, bias)
        y = Gelu <approximate: string = @approximate> (total)
    }""",
    "BiasSoftmax": """<axis> (x, bias) => (y) {
        total = Add(x, bias)
        y = Softmax <axis: int = @axis> (total)
    }""",
    "BiasDropoutResidual": """(x, bias, keep, scale, zero, residual) => (y) {
        total = Add(x, bias)
        scaled = Mul(total, scale)
        kept = Where(keep, scaled, zero)
        y = Add(kept, residual)
    }""",
    "QuickGelu": """(x, alpha) => (y) {
        scaled = Mul(x, alpha)
        gate = Sigmoid(scaled)
        y = Mul(x, gate)
    }""",
    "Silu": """(x) => (y) {
        gate = Sigmoid(x)
        y = Mul(x, gate)
    }""",
    "RMSNorm": """(x, scale, epsilon, axes) => (y) {
        square = Mul(x, x)
        mean = ReduceMean(square, axes)
        padded = Add(mean, epsilon)
        root = Sqrt(padded)
        inverse = Reciprocal(root)
        unit = Mul(x, inverse)
        y = Mul(unit, scale)
    }""",
    "SkipLayerNorm": f"""<axis, epsilon, stash_type> (x, skip, scale, shift) => (y, total) {{
        total = Add(x, skip)
        {_NORMALIZE_TOTAL}
    }}""",
    "BiasSkipLayerNorm": f"""<axis, epsilon, stash_type> (a, b, c, scale, shift) => (y, total) {{
        partial = Add(a, b)
        total = Add(partial, c)
        {_NORMALIZE_TOTAL}
    }}""",
}


def define(model: ir.Model, name: str) -> ir.Function:
    """Adds a fused op's definition to the model, unless it is there."""
    key = (DOMAIN, name, "")
    if key not in model.functions:
        header = f'<domain: "{DOMAIN}", opset_import: ["" : {model.opset_imports[""]}]>'
        proto = onnx.parser.parse_function(f"{header} {name} {_DEFINITIONS[name]}")
        model.functions[key] = ir.serde.deserialize_function(proto)
        model.opset_imports[DOMAIN] = 1
        model.ir_version = max(model.ir_version, 8)  # the first with functions
    return model.functions[key]
