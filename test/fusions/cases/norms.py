from fusions.fusion_cases import Fires, Stays

X = "float[N,S,8] x, float[8] G, float[8] B => y"
CENTRE = "m = ReduceMean(x, [-1]) d = Sub(x, m)"
ROOT = "q = Pow(d, 2.0) v = ReduceMean(q, [-1]) e = Add(v, 0.1) r = Sqrt(e)"
AFFINE = "g = Mul(n, G) y = Add(g, B)"
RMS = "q = Mul(x, x) v = ReduceMean(q, [2]) e = Add(0.1, v) r = Sqrt(e)"
SHIFTED = "m = ReduceMax(x, [-1]) d = Sub(x, m) e = Exp(d)"
SKIP = "float[N,3,8] x, float[N,3,8] skip, float[8] G, float[8] B, float[8] C"

# fmt: off
CASES = [
    Fires("layer_norm", "pytorch", f"{X} {{ {CENTRE} {ROOT} n = Div(d, r) {AFFINE} }}",
          "LayerNormalization"),
    Fires("layer_norm", "opset 11, centred twice", f"""{X} {{
        m = ReduceMean <axes = [-1]> (x) d = Sub(x, m) again = Sub(x, m) q = Mul(d, d)
        v = ReduceMean <axes = [2]> (q) e = Add(v, 0.1) r = Sqrt(e)
        n = Div(again, r) {AFFINE} }}""",
          "LayerNormalization", opset=11),
    Fires("layer_norm", "tensorflow", f"""{X} {{ {CENTRE} {ROOT}
        i = Reciprocal(r) k = Mul(i, G) a = Mul(x, k) b = Mul(m, k) c = Sub(B, b)
        y = Add(a, c) }}""",
          "LayerNormalization"),
    Fires("layer_norm", "flax", f"""{X} {{ {CENTRE}
        q = Mul(x, x) a = ReduceMean(q, [-1]) b = Mul(m, m) c = Sub(a, b) v = Max(0.0, c)
        e = Add(v, 0.1) i = Pow(e, -0.5) k = Mul(i, G) g = Mul(d, k) y = Add(g, B) }}""",
          "LayerNormalization"),
    Fires("layer_norm", "two axes, no epsilon, no scale", """float[N,3,8] x => y {
        m = ReduceMean(x, [2, 1]) d = Sub(x, m) q = Pow(d, 2) v = ReduceMean(q, [1, -1])
        r = Sqrt(v) y = Div(d, r) }""", "LayerNormalization"),
    Fires("layer_norm", "dims restored by Unsqueeze", f"""float[2,3,8] x, float[1,1,8] G => y {{
        flat = ReduceMean <keepdims = 0> (x, [-1]) m = Unsqueeze(flat, [2]) d = Sub(x, m) {ROOT}
        n = Div(d, r) y = Mul(G, n) }}""", "LayerNormalization"),
    Fires("layer_norm", "a scale per row stays outside", f"""
        float[8,8] x, float[8,1] G, float[8] B => y {{ {CENTRE} {ROOT} n = Div(d, r) {AFFINE} }}""",
          "LayerNormalization Mul Add"),
    Fires("layer_norm", "a residual stays outside", f"""{X} {{
        {CENTRE} {ROOT} n = Div(d, r) g = Mul(n, G) y = Add(g, x) }}""", "LayerNormalization Add"),
    Stays("layer_norm", "middle axis", f"""{X} {{
        {(CENTRE + ROOT).replace("-1", "1")} n = Div(d, r) {AFFINE} }}""", "not the last"),
    Stays("layer_norm", "mean of another axis", f"""{X} {{
        {CENTRE.replace("-1", "1")} {ROOT} n = Div(d, r) {AFFINE} }}""", "same rows"),
    Stays("layer_norm", "x not centred", f"{X} {{ {CENTRE} {ROOT} n = Div(x, r) {AFFINE} }}",
          "divide the rows"),

    Fires("rms_norm", "reciprocal", f"""{X} {{
        {RMS} i = Reciprocal(r) n = Mul(x, i) y = Mul(G, n) }}""", "RMSNorm"),
    Fires("rms_norm", "no scale", f"{X} {{ {RMS} y = Div(x, r) }}", "RMSNorm"),
    Fires("rms_norm", "standard op", f"{X} {{ {RMS} n = Div(x, r) {AFFINE} }}",
          "RMSNormalization Add", opset=23),
    Stays("rms_norm", "multiplied", f"{X} {{ {RMS} y = Mul(x, r) }}", "divide the rows"),

    Fires("softmax", "stable", f"""{X} {{
        m = ReduceMax(x, [1]) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, [-2]) y = Div(e, s) }}""",
          "Softmax"),
    Fires("softmax", "reciprocal", f"""{X} {{
        {SHIFTED} s = ReduceSum(e, [2]) i = Reciprocal(s) y = Mul(i, e) }}""", "Softmax"),
    Fires("softmax", "expanded sum", f"""float[2,8] x => y {{ {SHIFTED}
        s = ReduceSum <keepdims = 0> (e, [1]) u = Unsqueeze(s, [1]) w = Expand(u, [2, 8])
        y = Div(e, w) }}""", "Softmax"),
    Stays("softmax", "maximum of another axis", f"""{X} {{
        m = ReduceMax(x, [1]) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, [2]) y = Div(e, s) }}""",
          "maximum is not subtracted"),
    Stays("softmax", "no maximum", f"{X} {{ e = Exp(x) s = ReduceSum(e, [2]) y = Div(e, s) }}",
          "maximum is not subtracted"),
    Fires("softmax", "a factor of nearly 1 stays", f"""{X} {{
        {SHIFTED} s = ReduceSum(e, [2]) p = Div(e, s) y = Mul(p, 0.9999998) }}""", "Softmax Mul"),
    Stays("softmax", "sum broadcast across rows", """float[4,4] x => y {
        e = Exp(x) s = ReduceSum <keepdims = 0> (e, [1]) y = Div(e, s) }""", "keeps its dims"),
    Stays("softmax", "two axes", f"{X} {{ e = Exp(x) s = ReduceSum(e, [1, 2]) y = Div(e, s) }}",
          "2 axes"),

    Fires("bias_softmax", "default axis", f"{X} {{ s = Add(B, x) y = Softmax(s) }}", "BiasSoftmax"),
    Fires("bias_softmax", "middle axis", """float[2,5,5] x, float[5,1] b => y {
        s = Add(x, b) y = Softmax <axis = 1> (s) }""", "BiasSoftmax"),
    Fires("bias_softmax", "a row of -inf", """float[2,2] x => y {
        s = Add(x, [[-inf, -inf], [0.0, -inf]]) y = Softmax(s) }""", "BiasSoftmax"),
    Fires("bias_softmax", "opset 11, last axis", f"""{X} {{
        s = Add(x, B) p = Softmax <axis = 2> (s) y = Neg(p) }}""", "BiasSoftmax Neg", opset=11),
    Stays("bias_softmax", "opset 11 flattens", f"{X} {{ s = Add(x, B) y = Softmax(s) }}", opset=11),
    Stays("bias_softmax", "sum returned", f"{X}, s {{ s = Add(x, B) y = Softmax(s) }}",
          "also used"),

    Fires("skip_layer_norm", "plain", f"""{SKIP} => y {{
        s = Add(x, skip) y = LayerNormalization <epsilon = 0.3> (s, G, B) }}""", "SkipLayerNorm"),
    Fires("skip_layer_norm", "bias first, no shift", f"""{SKIP} => y {{
        b = Add(C, x) s = Add(skip, b) y = LayerNormalization(s, G) }}""", "BiasSkipLayerNorm"),
    Fires("skip_layer_norm", "Sum", f"""{SKIP} => y {{
        s = Sum(x, skip, C) y = LayerNormalization(s, G, B) }}""", "BiasSkipLayerNorm"),
    Fires("skip_layer_norm", "sum used earlier and returned", f"""{SKIP} => y, s {{
        s = Add(x, skip) t = Tanh(s) n = LayerNormalization(s, G, B) y = Mul(n, t) }}""",
          "SkipLayerNorm Tanh Mul"),
    Fires("skip_layer_norm", "both broadcast, two axes", """
        float[2,1,8] x, float[3,1] skip, float[3,8] G => y {
        s = Add(x, skip) y = LayerNormalization <axis = 1> (s, G) }""", "SkipLayerNorm"),
    Fires("skip_layer_norm", "decomposed", f"""float[N,8] a, float[N,8] b, float[8] G, float[8] B
        => y {{ x = Add(a, b) {CENTRE} {ROOT} n = Div(d, r) {AFFINE} }}""", "SkipLayerNorm"),
    Stays("skip_layer_norm", "mean returned", f"""{SKIP} => y, m {{
        s = Add(x, skip) y, m = LayerNormalization(s, G, B) }}""", "other outputs"),
    Stays("skip_layer_norm", "scale made from the sum", f"""{SKIP} => y {{ s = Add(x, skip)
        g = ReduceMax <keepdims = 0> (s, [0, 1]) y = LayerNormalization(s, g) }}""", "computed"),
    Stays("skip_layer_norm", "sum as scale", """float[8] x, float[8] skip => y {
        s = Add(x, skip) y = LayerNormalization(s, s) }""", "its own"),
]
