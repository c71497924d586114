from fusions.fusion_cases import Fires, Stays

X = "float[N,S,4] x, float[4,4] W, float[4] G"
FIRST = "y = Gather <axis = 1> (z, 0)"

# fmt: off
CASES = [
    Fires("select_rows_early", "a residual that forks", f"""{X} => y {{
        m = MatMul(x, W) r = Add(m, x) n = LayerNormalization(r, G) f = MatMul(n, W) z = Mul(f, r)
        y = Gather <axis = 1> (z, -1) }}""",
          "Gather MatMul SkipLayerNorm MatMul Mul Squeeze"),
    Fires("select_rows_early", "the queries of an attention", f"""
        float[N,S,4] q, float[N,2,2,S] k, float[N,2,S,2] v, float[S,S] mask => y {{
        r = Reshape(q, [0, 0, 2, 2]) t = Transpose <perm = [0, 2, 1, 3]> (r) s = MatMul(t, k)
        m = Mul(s, mask) p = Softmax(m) o = MatMul(p, v) u = Transpose <perm = [0, 2, 1, 3]> (o)
        z = Reshape(u, [0, 0, 4]) {FIRST} }}""",
          "Gather Gather Reshape Transpose MatMul Mul Softmax MatMul Transpose Reshape Squeeze"),
    Fires("select_rows_early", "a Slice of a Gemm", """
        float[8,4] x, float[4,4] W, float[8,1] c => y {
        z = Gemm(x, W, c) y = Slice(z, [5], [0], [0], [-2]) }""", "Slice Slice Gemm"),
    Stays("select_rows_early", "another user", f"""{X} => y, t {{
        z = MatMul(x, W) t = Tanh(z) {FIRST} }}""", "no costly op"),
    Stays("select_rows_early", "a softmax across the rows", f"""{X} => y {{
        z = Softmax <axis = 1> (x) {FIRST} }}""", "no costly op"),
    Stays("select_rows_early", "a norm across the rows", """float[N,4,4] x, float[4] G => y {
        z = LayerNormalization <axis = 1> (x, G) y = Gather <axis = 1> (z, 0) }""", "no costly op"),
    Stays("select_rows_early", "most rows", """float[4,4] x, float[4,4] W => y {
        z = MatMul(x, W) y = Slice(z, [1], [4]) }""", "more than half"),
]
