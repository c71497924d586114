from fusions.fusion_cases import Fires, Stays

CONV = "float[N,4,5,5] x, float[6,2,2,2] W, float[6] B"
UP = "float[N,4,3,3] x, float[4,3,2,2] W, float[6] B"
STATISTICS = "float[6] Scale, float[6] Shift, float[6] Mean, float[6] Var"
NORM = "BatchNormalization <epsilon = 0.1> (c, Scale, Shift, Mean, Var)"
C, T = "c = Conv <group = 2> (x, W, B)", "c = ConvTranspose <group = 2, strides = [2, 2]> (x, W, B)"

# fmt: off
CASES = [
    Fires("conv_mul", "groups", f"{CONV}, float[6,1,1] K => y {{ {C} y = Mul(K, c) }}", "Conv"),
    Fires("conv_mul", "transposed", f"{UP}, float[1,6,1,1] K => y {{ {T} y = Mul(c, K) }}",
          "ConvTranspose"),
    Fires("conv_mul", "1-D, divisor, no bias", """float[1,2,7] x, float[3,2,2] W => y {
        c = Conv(x, W) y = Div(c, 3.0) }""", "Conv"),
    Fires("conv_mul", "shared weights", f"""{CONV}, float[N,4,5,5] z, float[6,1,1] K => y, other {{
        {C} y = Mul(c, K) other = Conv <group = 2> (z, W, B) }}""", "Conv Conv"),
    Stays("conv_mul", "per column", """float[1,2,4,4] x, float[4,2,1,1] W, float[4] K => y {
        c = Conv(x, W) y = Mul(c, K) }""", "per channel"),
    Stays("conv_mul", "widens one channel", """float[1,2,4,4] x, float[1,2,1,1] W, float[3,1,1] K
        => y { c = Conv(x, W) y = Mul(c, K) }""", "per channel"),
    Stays("conv_mul", "raises the rank", f"""{CONV}, float[1,1,6,1,1] K => y {{
        {C} y = Mul(c, K) }}""", "per channel"),
    Stays("conv_mul", "infinite", f"{CONV} => y {{ {C} y = Mul(c, inf) }}", "not finite"),
    Stays("conv_mul", "tiny", f"{CONV} => y {{ {C} y = Mul(c, 1e-30) }}", "underflow"),
    Stays("conv_mul", "a second difference", """float[1,1,7] x => y {
        c = Conv(x, [[[1.0, -2.0, 1.0]]]) y = Div(c, 0.01) }""", "exact"),
    Stays("conv_mul", "conv as divisor", f"{CONV} => y {{ {C} y = Div(2.0, c) }}"),

    Fires("conv_add", "add", f"{CONV}, float[6,1,1] K => y {{ {C} y = Add(K, c) }}", "Conv"),
    Fires("conv_add", "subtract", f"{UP} => y {{ {T} y = Sub(c, 2.0) }}", "ConvTranspose"),
    Stays("conv_add", "per pixel", f"{CONV}, float[4,4] K => y {{ {C} y = Add(c, K) }}",
          "per channel"),

    Fires("conv_bn", "groups", f"{CONV}, {STATISTICS} => y {{ {C} y = {NORM} }}", "Conv"),
    Fires("conv_bn", "transposed, then a scale", f"""{UP}, {STATISTICS} => y {{
        {T} n = {NORM} y = Mul(n, 2.0) }}""", "ConvTranspose"),
    Stays("conv_bn", "training", f"""{CONV}, {STATISTICS} => y {{
        {C} y, m, v = {NORM.replace("epsilon = 0.1", "training_mode = 1")} }}""", "training"),

    Fires("mul_conv", "groups and pads", f"""{CONV}, float[4,1,1] K => y {{
        s = Mul(K, x) y = Conv <group = 2, pads = [1, 1, 1, 1]> (s, W, B) }}""", "Conv"),
    Fires("mul_conv", "transposed", f"""{UP}, float[4,1,1] K => y {{
        s = Div(x, K) y = ConvTranspose <group = 2> (s, W, B) }}""", "ConvTranspose"),
    Stays("mul_conv", "raises the rank", """float[4] x, float[2,3,1] W, float[1,3,1] K
        => y { s = Mul(x, K) y = Conv(s, W) }""", "per channel"),
    Stays("mul_conv", "widens the input", """float[1,1,4,4] x, float[2,3,1,1] W, float[3,1,1] K
        => y { s = Mul(x, K) y = Conv(s, W) }""", "per channel"),
]
