"""Constants in .mlir input, of each element type and in each spelling."""

import ml_dtypes
import numpy as np
import pytest

import kpad

DTYPES = {
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "f32": np.float32,
    "f64": np.float64,
    "i1": np.bool_,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
}
SMALL, LARGE = (4, 3), (4, 300)


def listed(array):
    numbers = array.astype(float if array.dtype.kind not in "ib" else array.dtype).tolist()
    return str(numbers).lower()


def spellings(element):
    """Each with its values, and the resources that it needs."""
    random = np.random.default_rng(0)
    for shape in (SMALL, LARGE):
        data = random.integers(-3, 4, shape).astype(DTYPES[element])
        digits = data.tobytes().hex()
        yield f"dense<{listed(data)}>", data, ""
        yield f"dense<{listed(data[0, 0])}>", np.full_like(data, data[0, 0]), ""
        yield f'dense<"0x{digits}">', data, ""
        yield f"dense_resource<r{shape[1]}>", data, f'r{shape[1]}: "0x08000000{digits}"'
        sparse = np.zeros_like(data)
        sparse[[0, 3], [2, 1]] = (1, 2)
        yield f"sparse<[[0, 2], [3, 1]], {listed(sparse[[0, 3], [2, 1]])}>", sparse, ""


def readers(name, element, shape):
    """The constant is multiplied, looked up in, and returned. Gives the text and the results."""
    kind, wide = f"tensor<4x{shape[1]}x{element}>", "f32" if "f" in element else "i32"
    wide = element if element.endswith("64") else wide
    product, row = f"tensor<2x{shape[1]}x{wide}>", f"tensor<3x{element}>"
    text = f"""
      {name}z = arith.constant dense<{"0.0" if "f" in element else "0"}> : {product}
      {name}p = linalg.matmul ins(%x, {name} : tensor<2x4x{element}>, {kind})
          outs({name}z : {product}) -> {product}
      {name}e = tensor.empty() : {row}
      {name}r = linalg.generic {{indexing_maps = [#row], iterator_types = ["parallel"]}}
          outs({name}e : {row}) {{
      ^bb0(%out: {element}):
        %column = linalg.index 0 : index
        %a = tensor.extract {name}[%three, %column] : {kind}
        %b = tensor.extract {name}[%three, %one] : {kind}
        %sum = arith.{"addf" if "f" in element else "ori"} %a, %b : {element}
        linalg.yield %sum : {element}
      }} -> {row}"""
    return text, {f"{name}p": product, f"{name}r": row, name: kind}


def write_module(path, element, constants):
    lines, results = [], {}
    for number, (spelling, data, _) in enumerate(constants):
        text, more = readers(name := f"%k{number}", element, data.shape)
        lines += [f"{name} = arith.constant {spelling} : {more[name]}", text]
        results |= more
    kinds, blobs = ", ".join(results.values()), ", ".join(filter(None, (c[2] for c in constants)))
    path.write_text(f"""#row = affine_map<(i) -> (i)>
        func.func @main(%x: tensor<2x4x{element}>) -> ({kinds}) {{
          %one = arith.constant 1 : index
          %three = arith.constant 3 : index
          {chr(10).join(lines)}
          return {", ".join(results)} : {kinds}
        }}
        {{-# dialect_resources: {{ builtin: {{ {blobs} }} }} #-}}""")


def check_constants(path, element, constants):
    write_module(path, element, constants)
    x = np.arange(8).reshape(2, 4).astype(DTYPES[element])
    outputs = iter(kpad.compile(path, threads=1).run(None, {"arg0": x}))
    for spelling, data, _ in constants:
        product, row, whole = (next(outputs).astype(float) for _ in range(3))
        combined = (np.add if "f" in element else np.bitwise_or)(data[3, :3], data[3, 1])
        np.testing.assert_array_equal(product, x.astype(float) @ data.astype(float), spelling[:20])
        np.testing.assert_array_equal(row, combined.astype(float), spelling[:20])
        np.testing.assert_array_equal(whole, data.astype(float), spelling[:20])


@pytest.mark.parametrize("element", DTYPES)
def test_each_spelling(tmp_path, element):
    check_constants(tmp_path / "m.mlir", element, list(spellings(element)))


@pytest.mark.parametrize(
    ("element", "spelling", "widen", "expected"),
    [
        ("bf16", "dense<[0x7FC0, 0xFF80, 0x0001]>", "arith.extf", [np.nan, -np.inf, 2.0**-133]),
        ("bf16", "dense<0x7F80>", "arith.extf", [np.inf] * 3),
        ("f16", "sparse<>", "arith.extf", [0, 0, 0]),
        ("f16", "sparse<[[1]], [2.5]>", "arith.extf", [0, 2.5, 0]),
        ("f16", "sparse<[[0], [2]], 1.5>", "arith.extf", [1.5, 0, 1.5]),
        ("f8E4M3FN", "dense<[1.0, -2.0, 0.5]>", "arith.extf", [1, -2, 0.5]),
        ("f8E5M2", "dense<[1.0, -2.0, 0.5]>", "arith.extf", [1, -2, 0.5]),
        ("i8", "dense<200>", "arith.uitofp", [200] * 3),
        ("i64", "dense<18446744073709551615>", "arith.sitofp", [-1] * 3),
        ("complex<f32>", "dense<[(1.0, 2.0), (3.0, 4.0), (5.0, 6.0)]>", "complex.im", [2, 4, 6]),
    ],
)
def test_rare_types_and_values(tmp_path, element, spelling, widen, expected):
    cast = "" if "complex" in element else "to f32"
    (tmp_path / "m.mlir").write_text(f"""#row = affine_map<(i) -> (i)>
        func.func @main(%places: tensor<3xi32>, %y: tensor<3xf32>) -> tensor<3xf32> {{
          %table = arith.constant {spelling} : tensor<3x{element}>
          %r = linalg.generic {{indexing_maps = [#row, #row], iterator_types = ["parallel"]}}
              ins(%places : tensor<3xi32>) outs(%y : tensor<3xf32>) {{
          ^bb0(%place: i32, %out: f32):
            %index = arith.index_cast %place : i32 to index
            %narrow = tensor.extract %table[%index] : tensor<3x{element}>
            %wide = {widen} %narrow : {element} {cast}
            linalg.yield %wide : f32
          }} -> tensor<3xf32>
          return %r : tensor<3xf32>
        }}""")
    feeds = {"arg0": np.array([2, 1, 0], np.int32), "arg1": np.zeros(3, "f")}
    [result] = kpad.compile(tmp_path / "m.mlir", threads=1).run(None, feeds)
    np.testing.assert_array_equal(result[::-1], np.array(expected, "f"))
