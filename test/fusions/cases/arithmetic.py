from fusions.fusion_cases import Fires, Stays

AB = "float[N,4] a, float[N,4] b => y"
X = "float[N,4] x, float[4] A, float[4] B => y"
WHERE = "bool[N,4] c, float[N,4] a, float[4] b"
RANDOM = "r = RandomUniformLike <seed = 1.0, low = -1.0, high = 2.0> (a)"

# fmt: off
CASES = [
    Fires("div_mul", "plain", f"{AB} {{ i = Div(1.0, a) y = Mul(b, i) }}", "Div"),
    Fires("div_mul", "Reciprocal", """float[N,1] a, float[4] b => y {
        i = Reciprocal(a) y = Mul(i, b) }""", "Div"),
    Fires("div_mul", "ones that b covers", """float[N,1] a, float[2] b => y {
        i = Div([1.0, 1.0], a) y = Mul(i, b) }""", "Div"),
    Stays("div_mul", "ones that widen", """float[N,1] a, float[1] b => y {
        i = Div([1.0, 1.0], a) y = Mul(i, b) }""", "larger"),
    Stays("div_mul", "a one that raises the rank", f"""{AB} {{
        i = Div([[[1.0]]], a) y = Mul(i, b) }}""", "larger"),
    Stays("div_mul", "mostly ones", f"{AB} {{ i = Div([1.0, 1.0, 2.0, 1.0], a) y = Mul(i, b) }}",
          "not 1"),
    Stays("div_mul", "integers", "int64[9] a, int64[9] b => y { i = Div(1, a) y = Mul(i, b) }",
          "integer"),
    Stays("div_mul", "squared", f"{AB} {{ i = Div(1.0, a) y = Mul(i, i) }}", "squared"),
    Fires("divide", "plain", f"{AB} {{ i = Pow(a, -1.0) y = Mul(b, i) }}", "Div"),
    Stays("divide", "another power", f"{AB} {{ i = Pow(a, -2.0) y = Mul(b, i) }}", "exponent"),

    Fires("subtract", "Neg", f"{AB} {{ n = Neg(b) y = Add(n, a) }}", "Sub"),
    Fires("subtract", "times -1", f"{AB} {{ n = Mul(-1.0, b) y = Add(a, n) }}", "Sub"),
    Stays("subtract", "times -2", f"{AB} {{ n = Mul(-2.0, b) y = Add(a, n) }}", "factor"),
    Fires("binary_sum", "two", f"{AB} {{ y = Sum(a, b) }}", "Add"),
    Stays("binary_sum", "four", f"{AB} {{ y = Sum(a, b, a, b) }}", "more than three"),

    Fires("not_where", "plain", f"{WHERE} => y {{ n = Not(c) y = Where(n, a, b) }}", "Where"),
    Fires("not_where", "twice", f"{WHERE} => y {{ m = Not(c) n = Not(m) y = Where(n, a, b) }}",
          "Where"),
    Fires("not_where", "shared", f"""{WHERE} => y, z {{
        n = Not(c) y = Where(n, a, b) z = Cast <to = 1> (n) }}""", "Not Where Cast"),
    Stays("not_where", "no Not", f"{WHERE} => y {{ n = Xor(c, c) y = Where(n, a, b) }}"),

    Fires("expand_elementwise", "computed shape", """float[N,4] a, float[4] b => y {
        s = Shape(a) e = Expand(b, s) y = Sub(e, a) }""", "Sub"),
    Fires("expand_elementwise", "both", """float[3,1] a, float[4] b => y {
        d = Expand(a, [3, 4]) e = Expand(b, [3, 4]) y = Less(d, e) }""", "Less"),
    Stays("expand_elementwise", "needed", """float[4] a, float[4] b => y {
        e = Expand(b, [3, 4]) y = Add(a, e) }""", "needless"),

    Fires("constant_chain", "products", f"{X} {{ m = Mul(A, x) n = Div(m, 3.0) y = Mul(n, B) }}",
          "Mul"),
    Fires("constant_chain", "sums", f"{X} {{ m = Sub(x, A) y = Add(B, m) }}", "Add"),
    Fires("constant_chain", "alternating", f"""{X} {{
        m = Mul(x, A) s = Sub(m, B) n = Mul(s, 3.0) t = Add(n, A) y = Div(t, B) }}""", "Mul Add"),
    Stays("constant_chain", "rounding on purpose", f"""{X} {{
        m = Add(x, 12582912.0) y = Sub(m, 12582912.0) }}""", "cancel"),
    Stays("constant_chain", "overflow", """float[4] a => y {
        t = Tanh(a) m = Mul(t, 1e-25) y = Mul(m, 1e-25) }""", "range"),
    Stays("constant_chain", "outer product", """float[3,4] x, float[3,1] A, float[4] B => y {
        m = Mul(x, A) y = Mul(m, B) }""", "larger"),
    Stays("constant_chain", "integers", "int64[9] x => y { m = Div(x, 2) y = Mul(m, 2) }", "type"),
    Stays("constant_chain", "x as divisor", f"{X} {{ m = Div(A, x) y = Mul(m, B) }}", "constant"),

    Fires("random_uniform", "scale and shift", f"""{AB} {{
        {RANDOM} m = Mul(r, 3.0) y = Add(0.5, m) }}""", "RandomUniformLike"),
    Stays("random_uniform", "negative scale", f"{AB} {{ {RANDOM} y = Mul(r, -3.0) }}", "positive"),
]
