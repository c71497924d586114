from fusions.fusion_cases import Fires, Stays

QKV = "float[N,S,6] x, float[6,8] Q, float[6,4] K, float[6,4] V, float[8] A, float[1,4] B"
PAIR = "float[4,5] U, float[4,5] V, float[5] A, float[5] B"
PRODUCTS = "p = MatMul(a, U) q = MatMul(b, V) s = Add(p, A) t = Add(B, q)"


def grouped(shape, axis, ops):
    text = f"""float[{shape}] x, {PAIR} => y {{ a, b = Split <axis = {axis}, num_outputs = 2> (x)
        {PRODUCTS} y = Concat <axis = {axis}> (s, t) }}"""
    return Fires("grouped_matmul", f"axis {axis} of {shape}", text, ops)


# fmt: off
CASES = [
    Fires("merge_matmuls", "QKV, one without bias", f"""{QKV} => q, k, v {{
        a = MatMul(x, Q) s = Add(A, a) q = Reshape(s, [0, 0, 2, 4])
        b = MatMul(x, K) k = Transpose(b) c = MatMul(x, V) v = Add(c, B) }}""",
          "MatMul Add Split Reshape Transpose"),
    Fires("merge_matmuls", "Gemm", """float[N,6] x, float[4,6] U, float[6,3] V, float[4] B => a, b {
        a = Gemm <transB = 1> (x, U, B) b = MatMul(x, V) }""", "MatMul Add Split"),
    Fires("merge_matmuls", "vector, one left out", """
        float[6] z, float[6,4] U, float[6,3] V, float[6,2] W => a, b, y { x = Tanh(z)
        c = MatMul(x, W) y = Relu(c) a = MatMul(x, U) b = MatMul(x, V) }""",
          "Tanh MatMul Split MatMul Relu"),
    Stays("merge_matmuls", "SwiGLU", f"""{QKV} => y {{
        g = MatMul(x, K) u = MatMul(x, V) s = Sigmoid(g) m = Mul(g, s) y = Mul(m, u) }}""",
          "views"),
    Stays("merge_matmuls", "scaled Gemm", """float[N,6] x, float[6,4] U, float[6,3] V => a, b {
        a = Gemm <alpha = 2.0> (x, U) b = MatMul(x, V) }""", "fewer than two"),

    Fires("recurrent_gates", "GRU", """float[N,3] x, float[N,4] h, float[3,4] Wz, float[3,4] Wr,
        float[3,4] Wn, float[4,4] Uz, float[4,4] Ur, float[4,4] Un, float[4] B => y {
        xz = MatMul(x, Wz) hz = MatMul(h, Uz) sz = Add(xz, hz) z = Sigmoid(sz)
        xr = MatMul(x, Wr) hr = MatMul(h, Ur) sr = Add(xr, hr) r = Sigmoid(sr)
        xn = MatMul(x, Wn) hn = Gemm(h, Un, B) rn = Mul(r, hn) sn = Add(xn, rn) n = Tanh(sn)
        d = Sub(h, n) k = Mul(z, d) y = Add(n, k) }""",
          "MatMul Split MatMul Add Split Add Sigmoid Add Sigmoid Mul Add Tanh Sub Mul Add"),
    Fires("recurrent_gates", "LSTM", """float[N,3] x, float[N,4] h, float[N,4] c, float[7,4] Wi,
        float[7,4] Wf, float[7,4] Wg, float[7,4] Wo, float[4] B => y { j = Concat <axis = 1> (x, h)
        pi = Gemm(j, Wi) pf = Gemm(j, Wf, B) pg = Gemm(j, Wg) po = Gemm(j, Wo)
        i = Sigmoid(pi) f = Sigmoid(pf) g = Tanh(pg) o = Sigmoid(po)
        a = Mul(f, c) b = Mul(i, g) s = Add(a, b) t = Tanh(s) y = Mul(o, t) }""",
          "Concat MatMul Add Split Sigmoid Sigmoid Tanh Sigmoid Mul Mul Add Tanh Mul"),
    Stays("recurrent_gates", "GLU", f"""{QKV} => y {{
        g = MatMul(x, K) u = MatMul(x, V) s = Sigmoid(g) y = Mul(s, u) }}""", "gate"),

    grouped("N,S,8", -1, "Reshape Transpose MatMul Add Transpose Reshape"),
    grouped("N,6,4", 1, "Reshape MatMul Add Reshape"),
    grouped("4,3,4", 0, "Reshape MatMul Add Reshape"),
    Fires("grouped_matmul", "separate results", f"""float[3,8] x, {PAIR} => s, t {{
        a = Slice(x, [0], [4], [1]) b = Slice(x, [4], [8], [1]) {PRODUCTS} }}""",
          "Reshape Transpose MatMul Add Transpose Reshape Split"),
    Stays("grouped_matmul", "unequal parts", f"""float[5,4] x, {PAIR} => s, t {{
        a, b = Split(x, [2, 3]) {PRODUCTS} }}""", "differ in shape"),

    Fires("parallel_matmuls", "rows", f"""float[3,4] a, float[3,4] b, {PAIR} => y {{
        {PRODUCTS} y = Concat <axis = 0> (s, t) }}""", "Concat Reshape MatMul Add Reshape"),
    Fires("parallel_matmuls", "columns", f"""float[N,4] a, float[N,4] b, {PAIR} => y {{
        {PRODUCTS} y = Concat <axis = 1> (q, p) }}""",
          "Concat Reshape Transpose MatMul Transpose Reshape"),
    Stays("parallel_matmuls", "wide inputs", """float[3,9] a, float[3,9] b, float[9,2] U,
        float[9,2] V => y { p = MatMul(a, U) q = MatMul(b, V) y = Concat <axis = 0> (p, q) }""",
          "cost more"),
]
