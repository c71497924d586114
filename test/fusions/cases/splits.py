from fusions.fusion_cases import Fires, Stays

X = "float[N,4,3] x"


def gathers(*indices):
    names = [f"y{number}" for number in range(len(indices))]
    nodes = (f"{y} = Gather <axis = 1> (x, {i})" for y, i in zip(names, indices, strict=True))
    return f"{X} => {', '.join(names)} {{ {' '.join(nodes)} }}"


def slices(first, second):
    return f"{X} => a, b {{ a = Slice(x, {first}) b = Slice(x, {second}) }}"


# fmt: off
CASES = [
    Fires("gather_split", "scalar, vector, negative", gathers(-1, [0], [1, -2]), "Split Squeeze"),
    Fires("gather_split", "one index twice", gathers([0, 1, 2], 3, [-1]), "Split Squeeze"),
    Fires("gather_split", "among other readers", """float[2,3] z => a, b, c { x = Tanh(z)
        c = Gather <axis = 1> (x, 0) g = Gather(x, 1) a = Neg(g) b = Gather <axis = -2> (x, 0) }""",
          "Tanh Gather Split Squeeze Squeeze Neg"),
    Stays("gather_split", "repeats hide a gap", gathers(0, 1, -1, 3), "gap"),
    Stays("gather_split", "repeats in one Gather", gathers([0, 0], [2, 3]), "consecutive"),
    Stays("gather_split", "reversed", gathers([1, 0], [2, 3]), "consecutive"),
    Stays("gather_split", "matrix of indices", gathers([[0, 1]], [2, 3]), "scalar or a vector"),
    Stays("gather_split", "dynamic axis", f"{X} => a, b {{ a = Gather(x, 0) b = Gather(x, 1) }}",
          "dynamic"),

    Fires("gather_slice", "mixed", f"""{X} => a, b, c {{ a = Slice(x, [1], [-1], [-2])
        b = Gather <axis = 1> (x, 0) c = Gather <axis = 1> (x, [3]) }}""", "Split Squeeze"),
    Fires("gather_slice", "clamped, other axes whole",
          slices("[0, -3], [9223372036854775807, 99]", "[-99, 0], [1, 3], [1, 2], [1, 1]"),
          "Split"),
    Fires("gather_slice", "beside a Gather that overlaps", f"""{X} => a, b, c {{
        a = Slice(x, [0], [2], [1]) b = Slice(x, [2], [4], [1]) c = Gather <axis = 1> (x, 0) }}""",
          "Split Gather"),
    Stays("gather_slice", "gap", slices("[0], [1], [1]", "[2], [4], [1]"), "gap"),
    Stays("gather_slice", "overlap", slices("[0], [3], [1]", "[2], [4], [1]"), "overlap"),
    Stays("gather_slice", "step", slices("[0], [2], [1], [2]", "[2], [4], [1]"), "step"),
    Stays("gather_slice", "two axes", slices("[0, 0], [2, 2], [1, 2]", "[2], [4], [1]"),
          "one axis"),

    Fires("split_concat", "round trip", f"""{X} => y {{
        a, b = Split <axis = 1> (x, [1, 3]) c = Concat <axis = -2> (a, b) y = Abs(c) }}""", "Abs"),
    Stays("split_concat", "swapped", f"""{X} => y {{
        a, b = Split <axis = 1> (x, [1, 3]) y = Concat <axis = 1> (b, a) }}"""),
    Stays("split_concat", "another axis", f"""{X} => y {{
        a, b = Split <axis = 1> (x, [2, 2]) y = Concat <axis = 2> (a, b) }}""", "rearranged"),
]
