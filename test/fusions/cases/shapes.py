from fusions.fusion_cases import Fires, Stays

X = "float[2,3,4] x => y"
IMAGE = "float[1,2,3,4] x => y"
TALL, WIDE = '"", [1.0, 1.0, 2.0, 1.0]', '"", [1.0, 1.0, 1.0, 1.5]'
LINEAR = 'Resize <mode = "linear">'

# fmt: off
CASES = [
    Fires("reshape_chain", "four kinds", f"""{X} {{
        a = Flatten(x) b = Unsqueeze(a, [0]) c = Reshape(b, [1, 0, 6, 2]) y = Squeeze(c) }}""",
          "Reshape"),
    Fires("reshape_chain", "0 refers to the intermediate", """float[N,3,4] x => y {
        a = Reshape(x, [-1, 4]) y = Reshape(a, [0, 2, 2]) }""", "Reshape"),
    Fires("reshape_chain", "round trip", """float[N,S,4] x => y {
        s = Shape(x) a = Reshape(x, [-1, 4]) y = Reshape(a, s) }""", "Identity"),
    Fires("reshape_chain", "empty", """float[0,4] x => y {
        a = Unsqueeze(x, [0]) y = Reshape <allowzero = 1> (a, [4, 0]) }""", "Reshape"),
    Stays("reshape_chain", "two dynamic sizes move", """float[N,S] x => y {
        a = Unsqueeze(x, [0]) y = Unsqueeze(a, [0]) }""", "constant"),

    Fires("transpose_chain", "composed", f"""{X} {{
        a = Transpose <perm = [1, 2, 0]> (x) y = Transpose <perm = [0, 2, 1]> (a) }}""",
          "Transpose"),
    Fires("transpose_chain", "cancelled", f"{X} {{ a = Transpose(x) b = Transpose(a) y = Abs(b) }}",
          "Abs"),
    Stays("transpose_chain", "first returned", f"{X}, a {{ a = Transpose(x) y = Transpose(a) }}",
          "also used"),
    Fires("batched_transpose", "keys", """float[2,5,3,4] x => y {
        h = Transpose <perm = [0, 2, 1, 3]> (x) f = Reshape(h, [6, 5, 4])
        t = Transpose <perm = [0, 2, 1]> (f) y = Reshape(t, [2, 3, 4, 5]) }""", "Transpose"),
    Stays("batched_transpose", "channel shuffle", """float[2,6] x => y {
        f = Reshape(x, [2, 2, 3]) t = Transpose <perm = [0, 2, 1]> (f) y = Reshape(t, [2, 6]) }""",
          "last two"),

    Fires("reduce_reshape", "restored", f"""{X} {{
        r = ReduceSum <keepdims = 0> (x, [1]) y = Reshape(r, [2, 1, 4]) }}""", "ReduceSum"),
    Fires("reduce_reshape", "dropped", """float[N,3,4,4] x => y {
        r = ReduceMean(x, [2, 3]) y = Flatten(r) }""", "ReduceMean"),
    Stays("reduce_reshape", "elsewhere", f"""{X} {{
        r = ReduceSum <keepdims = 0> (x, [1]) y = Unsqueeze(r, [0]) }}""", "other axes"),

    Fires("concat_chain", "nested", """float[N,2] a, float[N,3] b => y {
        c = Concat <axis = 1> (a, b) d = Concat <axis = -1> (b, c) e = Concat <axis = 1> (a, a)
        y = Concat <axis = 1> (d, b, e) }""", "Concat"),
    Stays("concat_chain", "another axis", f"""{X} {{
        c = Concat <axis = 1> (x, x) d = Neg(c) y = Concat <axis = 0> (c, d) }}""", "this axis"),

    Fires("resize_chain", "scales",
          f"{IMAGE} {{ a = {LINEAR} (x, {TALL}) y = {LINEAR} (a, {WIDE}) }}",
          "Resize"),
    Fires("resize_chain", "sizes", f"""{IMAGE} {{
        a = Resize(x, "", "", [1, 2, 3, 7]) y = Resize(a, "", "", [1, 2, 5, 7]) }}""", "Resize"),
    Stays("resize_chain", "one axis twice", f"""{IMAGE} {{
        a = {LINEAR} (x, {TALL}) y = {LINEAR} (a, {TALL}) }}""", "one spatial axis each"),
    Stays("resize_chain", "two modes", f"""{IMAGE} {{
        a = Resize(x, {TALL}) y = {LINEAR} (a, {WIDE}) }}""", "attributes"),
]
