from fusions.fusion_cases import Fires, Stays


def dropout(zero="0.0", outputs="y"):
    return f"""float[N,4] x, float[4] B, bool[N,4] keep, float[N,4] skip => {outputs} {{
        a = Add(x, B) m = Mul(a, 1.25) d = Where(keep, m, {zero}) y = Add(skip, d) }}"""


def filter_gradient(settings="pads = [1, 0, 2, 1], dilations = [2, 1]", axes="[0, 2, 3]"):
    return f"""float[N,2,7,6] x, float[N,4,4,5] dy {{
        a = Transpose <perm = [1, 0, 2, 3]> (x) b = Transpose <perm = [1, 0, 2, 3]> (dy)
        dw = Conv <{settings}> (a, b) db = ReduceSum <keepdims = 0> (dy, {axes}) }}"""


def attention(values="v", axis=-1, mask="keep"):
    return f"""float[N,4,4] s, float[N,4,4] v, float[N,4,4] dy, bool[4,4] keep, bool[4,4] other {{
        p = Softmax(s) a = Mul(p, 2.0) w = Where(keep, a, 0.0) y = MatMul(w, {values})
        t = Transpose <perm = [0, 2, 1]> (v) dw = MatMul(dy, t) da = Where({mask}, dw, 0.0)
        dp = Mul(da, 2.0) m = Mul(dp, p) sums = ReduceSum(m, [{axis}]) }}"""


HEADS = """float[N,2,4,4] s, float[N,2,4,3] v, float[N,4,2,3] dz {
    p = Softmax(s) y = MatMul(p, v) z = Transpose <perm = [0, 2, 1, 3]> (y)
    dy = Transpose <perm = [0, 2, 1, 3]> (dz) t = Transpose <perm = [0, 1, 3, 2]> (v)
    dp = MatMul(dy, t) m = Mul(dp, p) sums = ReduceSum(m, [-1]) }"""

# fmt: off
CASES = [
    Fires("bias_dropout_residual", "plain", dropout(), "BiasDropoutResidual"),
    Stays("bias_dropout_residual", "another filler", dropout(zero="1.0"), "constant 0"),
    Stays("bias_dropout_residual", "sum returned", dropout(outputs="y, a"), "also used"),

    Fires("conv_filter_bias_gradient", "pads and strides", filter_gradient(),
          "Pad Pad Transpose Transpose Conv Split Slice Squeeze"),
    Stays("conv_filter_bias_gradient", "another sum", filter_gradient(axes="[0, 2]"), "no later"),
    Stays("conv_filter_bias_gradient", "implicit pads", filter_gradient('auto_pad = "SAME_UPPER"'),
          "implicit"),

    Fires("attention_gradient", "dropout", attention(), "Softmax Mul Where MatMul Mul ReduceSum"),
    Fires("attention_gradient", "heads", HEADS, "Softmax MatMul Transpose Mul Transpose ReduceSum"),
    Stays("attention_gradient", "another mask", attention(mask="other"), "not masked"),
    Stays("attention_gradient", "other values", attention(values="dy"), "no earlier"),
    Stays("attention_gradient", "columns", attention(axis=1), "along the rows"),
]
# fmt: on
