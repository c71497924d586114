from fusions.fusion_cases import Fires, Stays

X = "float[N,8] x => y"
ERF = "s = Div(x, 1.4142135) e = Erf(s) p = Add(e, 1.0)"
CUBIC = "c = Pow(x, 3.0) d = Mul(c, 0.044715) i = Add(x, d) s = Mul(i, 0.7978845608)"
GATED = "p = Add(1.0, t) h = Mul(x, 0.5) y = Mul(h, p)"
RAMP = "s = Add(x, 3.0) c = Clip(s, 0.0, 6.0)"

# fmt: off
CASES = [
    Fires("gelu", "half last", f"{X} {{ {ERF} m = Mul(x, p) y = Mul(m, 0.5) }}", "Gelu"),
    Fires("gelu", "half of x", f"{X} {{ {ERF} m = Mul(0.5, x) y = Mul(p, m) }}", "Gelu"),
    Fires("gelu", "half of the gate", f"{X} {{ {ERF} m = Div(p, 2.0) y = Mul(x, m) }}", "Gelu"),
    Fires("gelu", "multiplied out", f"""{X} {{
        s = Mul([0.70710678], x) e = Erf(s) h = Mul(x, 0.5) m = Mul(h, e) y = Add(h, m) }}""",
          "Gelu"),
    Fires("gelu", "of a product, then gated", f"""float[2,8] a, float[2,8] b => y {{
        x = Mul(a, 3.0) {ERF} m = Mul(x, p) g = Mul(m, 0.5) y = Mul(g, b) }}""", "Mul Gelu Mul"),
    Stays("gelu", "another width", f"""{X} {{
        s = Div(x, 1.41) t = Erf(s) {GATED} }}""", "not x / √2"),
    Stays("gelu", "another x", f"""float[8] x, float[8] z => y {{
        {ERF} m = Mul(z, p) y = Mul(m, 0.5) }}""", "does not go on"),
    Stays("gelu", "an epsilon", f"""{X} {{
        {ERF} q = Add(p, 1e-7) m = Mul(x, q) y = Mul(m, 0.5) }}""", "does not go on"),
    Stays("gelu", "a constant raises the rank", f"""{X} {{
        {ERF} m = Mul(x, p) y = Mul(m, [[[0.5]]]) }}""", "broadcasting"),
    Fires("fast_gelu", "power", f"{X} {{ {CUBIC} t = Tanh(s) {GATED} }}", "Gelu"),
    Fires("fast_gelu", "factored", f"""{X} {{
        a = Mul(x, 0.7978845608) b = Mul(x, 0.044715) c = Mul(b, x) d = Add(c, 1.0) s = Mul(a, d)
        t = Tanh(s) {GATED} }}""", "Gelu"),
    Stays("fast_gelu", "a square", f"""{X} {{
        {CUBIC.replace("3.0", "2.0")} t = Tanh(s) {GATED} }}""", "cubic"),

    Fires("bias_gelu", "erf", "float[N,8] x, float[8] B => y { s = Add(x, B) y = Gelu(s) }",
          "BiasGelu"),
    Fires("bias_gelu", "tanh, bias first", """float[2,3,8] x, float[3,1] B => y {
        s = Add(B, x) y = Gelu <approximate = "tanh"> (s) }""", "BiasGelu"),
    Fires("bias_gelu", "decomposed", f"""float[N,8] a, float[8] B => y {{
        x = Add(B, a) {ERF} m = Mul(x, p) y = Mul(m, 0.5) }}""", "BiasGelu", opset=11),
    Stays("bias_gelu", "sum used again", """float[N,8] x, float[8] B => y {
        s = Add(x, B) g = Gelu(s) y = Mul(g, s) }""", "also used"),

    Fires("quick_gelu", "alpha", f"{X} {{ s = Mul(0.6, x) g = Sigmoid(s) y = Mul(g, x) }}",
          "QuickGelu"),
    Fires("quick_gelu", "alpha per column", """float[N,8] x, float[8] A => y {
        s = Mul(x, A) g = Sigmoid(s) y = Mul(x, g) }""", "QuickGelu"),
    Fires("quick_gelu", "float64", """double[8] x, double A => y {
        s = Mul(x, A) g = Sigmoid(s) y = Mul(x, g) }""", "QuickGelu"),
    Fires("quick_gelu", "divisor", f"{X} {{ s = Div(x, 0.6) g = Sigmoid(s) y = Mul(x, g) }}",
          "QuickGelu"),
    Fires("quick_gelu", "no alpha", f"{X} {{ g = Sigmoid(x) y = Mul(x, g) }}", "Silu"),
    Stays("quick_gelu", "another x", """float[8] x, float[8] z => y {
        s = Mul(z, 1.702) g = Sigmoid(s) y = Mul(x, g) }"""),
    Stays("quick_gelu", "gate returned", "float[8] x => y, g { g = Sigmoid(x) y = Mul(x, g) }",
          "also used"),

    Fires("softplus", "before a Tanh", f"""{X} {{
        e = Exp(x) s = Add(1.0, e) l = Log(s) y = Tanh(l) }}""", "Softplus Tanh"),
    Stays("softplus", "alone", f"{X} {{ e = Exp(x) s = Add(1.0, e) y = Log(s) }}", "overflows"),
    Stays("softplus", "two", f"{X} {{ e = Exp(x) s = Add(2.0, e) y = Log(s) }}", "constant 1"),
    Fires("mish", "decomposed", f"""{X} {{
        e = Exp(x) s = Add(e, 1.0) l = Log(s) t = Tanh(l) y = Mul(t, x) }}""", "Mish"),
    Stays("mish", "another x", """float[8] x, float[8] z => y {
        l = Softplus(z) t = Tanh(l) y = Mul(t, x) }"""),

    Fires("hard_swish", "clip", f"{X} {{ {RAMP} m = Mul(x, c) y = Div(m, 6.0) }}", "HardSwish"),
    Fires("hard_swish", "relu and min", f"""{X} {{
        s = Add(x, 3.0) r = Relu(s) c = Min(r, 6.0) m = Mul(c, 0.16666667) y = Mul(x, m) }}""",
          "HardSwish"),
    Fires("hard_swish", "hard sigmoid", f"""{X} {{
        g = HardSigmoid <alpha = 0.16666667> (x) y = Mul(x, g) }}""", "HardSwish"),
    Stays("hard_swish", "the default slope", f"{X} {{ g = HardSigmoid(x) y = Mul(x, g) }}", "ramp"),
    Fires("hard_sigmoid", "sixths", f"{X} {{ {RAMP} y = Div(c, 6.0) }}", "HardSigmoid"),
    Fires("hard_sigmoid", "unit clip", f"""{X} {{
        m = Mul(x, 0.2) s = Add(m, 0.5) y = Clip(s, 0.0, 1.0) }}""", "HardSigmoid"),
    Stays("hard_sigmoid", "another divisor", f"{X} {{ {RAMP} y = Div(c, 5.0) }}", "division"),

    Fires("leaky_relu", "max", f"{X} {{ m = Mul(x, 0.1) y = Max(m, x) }}", "LeakyRelu"),
    Fires("leaky_relu", "where", f"""{X} {{
        c = Less(x, 0.0) m = Mul(x, 3.0) y = Where(c, m, x) }}""", "LeakyRelu"),
    Stays("leaky_relu", "steep max", f"{X} {{ m = Mul(x, 3.0) y = Max(m, x) }}", "positive x"),
    Stays("leaky_relu", "third operand", f"{X} {{ m = Mul(x, 0.1) y = Max(x, m, 1.0) }}"),
    Fires("prelu", "where", """float[2,3,4] x, float[3,1] A => y {
        c = Greater(x, 0.0) m = Mul(A, x) y = Where(c, x, m) }""", "PRelu"),
    Fires("prelu", "two halves", """float[2,3,4] x, float[4] A => y {
        p = Relu(x) n = Min(x, 0.0) m = Mul(n, A) y = Add(m, p) }""", "PRelu"),
    Stays("prelu", "an infinite slope", f"""{X} {{
        p = Relu(x) n = Min(x, 0.0) m = Mul(n, inf) y = Add(m, p) }}""", "times 0"),
    Stays("prelu", "slope larger than x", """float[4] x, float[3,4] A => y {
        c = Greater(x, 0.0) m = Mul(A, x) y = Where(c, x, m) }""", "broadcasting"),
    Fires("clamp", "max first", f"{X} {{ m = Max(-1.0, x) y = Min(m, [2.0]) }}", "Clip"),
    Fires("clamp", "min first", f"{X} {{ m = Min(x, 2.0) y = Max(m, -1.0) }}", "Clip"),
    Fires("clamp", "relu last", f"{X} {{ m = Min(x, 2.0) y = Relu(m) }}", "Clip"),
    Stays("clamp", "crossed", f"{X} {{ m = Min(x, -1.0) y = Max(m, 2.0) }}", "cross"),

    Fires("relu_clip", "positive min", f"{X} {{ r = Relu(x) y = Clip(r, 0.5, 2.0) }}", "Clip"),
    Fires("relu_clip", "negative min", f"{X} {{ r = Relu(x) y = Clip(r, -1.0) }}", "Clip"),
    Fires("relu_clip", "no min", f'{X} {{ r = Relu(x) y = Clip(r, "", 2.0) }}', "Clip"),
    Fires("relu_clip", "max below 0", f"{X} {{ r = Relu(x) y = Clip(r, -2.0, -1.0) }}", "Clip"),
    Fires("relu_clip", "computed min", """float[N,8] x, float a => y {
        m = Abs(a) low = Neg(m) r = Relu(x) y = Clip(r, low, 2.0) }""", "Abs Neg Relu Clip"),
    Fires("relu_clip", "attributes", f"""{X} {{
        r = Relu(x) y = Clip <min = -1.0, max = 2.0> (r) }}""", "Clip", opset=9),
    Stays("relu_clip", "relu returned", "float[8] x => y, r { r = Relu(x) y = Clip(r, 1.0) }",
          "also used"),
]
