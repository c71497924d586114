from fusions.fusion_cases import Fires, Stays

ROWS = "uint8[N,5] a, uint8 P"
IMAGE = "uint8[1,2,5,5] a, uint8 P"
X = "x = DequantizeLinear(a, 0.02, P)"
SCALED = "Mul Cast Mul"


def matmul(weight, axis, node):
    return f"""{ROWS}, int8[{weight}] W, float[5] Var, float[5] B => y {{
        {X} w = DequantizeLinear <axis = {axis}> (W, Var) y = {node} }}"""


def conv(axis):
    return f"""{IMAGE}, int8[2,2,3,3] W, float[2] Var, float[2] B => y {{
        {X} w = DequantizeLinear <axis = {axis}> (W, Var)
        y = Conv <pads = [1, 0, 2, 1]> (x, w, B) }}"""


def moved(node, scale=0.02):
    return f"{IMAGE} => y {{ {X} m = {node} y = QuantizeLinear(m, {scale}, P) }}"


# fmt: off
CASES = [
    Fires("quantized_matmul", "per column", matmul("5,5", 1, "MatMul(x, w)"),
          "MatMulInteger Cast Mul"),
    Fires("quantized_matmul", "Gemm", matmul("5,5", 0, "Gemm <transB = 1> (x, w, B)"),
          "MatMulInteger Cast Mul Add"),
    Fires("quantized_matmul", "two activations", f"""{ROWS}, uint8[2,5,3] b, float s => y {{
        {X} w = DequantizeLinear(b, s, P) y = MatMul(x, w) }}""", f"MatMulInteger {SCALED}"),
    Stays("quantized_matmul", "a sum of any length", f"""uint8[2,N] a, uint8[N,3] b, uint8 P => y {{
        {X} w = DequantizeLinear(b, 0.5, P) y = MatMul(x, w) }}""", "overflow"),
    Stays("quantized_matmul", "a tiny scale", f"""{ROWS}, uint8[5,3] b => y {{
        {X} w = DequantizeLinear(b, 1e-30, P) y = MatMul(x, w) }}""", "range"),
    Stays("quantized_matmul", "per row", matmul("5,5", 0, "MatMul(x, w)"), "varies along"),
    Stays("quantized_matmul", "scaled", matmul("5,5", 1, "Gemm <alpha = 2.0> (x, w)"), "scales"),

    Fires("quantized_conv", "per filter", conv(0), "ConvInteger Cast Mul Add"),
    Stays("quantized_conv", "per input channel", conv(1), "varies along"),

    Fires("quantized_movement", "max pool", moved("MaxPool <kernel_shape = [2, 2]> (x)"),
          "MaxPool"),
    Fires("quantized_movement", "reorder", moved("Transpose(x)"), "Transpose"),
    Fires("quantized_movement", "round trip", moved("Identity(x)"), "Identity"),
    Stays("quantized_movement", "another scale", moved("Transpose(x)", 0.03), "differ"),

    Fires("relu_quantize", "unsigned", """float[N,5] x => y {
        r = Relu(x) y = QuantizeLinear(r, 0.02) }""", "QuantizeLinear"),
    Stays("relu_quantize", "room below zero", """float[N,5] x, uint8 P => y {
        r = Relu(x) y = QuantizeLinear(r, 0.02, P) }""", "lowest"),
]
