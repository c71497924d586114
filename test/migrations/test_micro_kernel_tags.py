"""A tag that names no micro-kernel gets the one that its kernel used to choose."""

import re

import onnx
import pytest
from onnx_text import parse

from kpad import pipelines
from kpad.options import Options
from kpad.pipelines.named import resolving_passes
from kpad.targets import find_target

BYTES = "int8[6,64] a, int8[64,16] W { y = MatMulInteger(a, W) }"
FLOATS = "float[6,96] a, float[96,16] W { y = MatMul(a, W) }"  # this k is not rotated
NAME = re.compile(r'micro_kernel = "(\w+)", ')


@pytest.mark.parametrize(
    ("target", "model", "precision", "names"),
    [
        ("x86_64+avx512bf16", FLOATS, "bf16", ["avx512_bf16"]),
        ("x86_64+avx512bf16", FLOATS, "int4", ["avx512_vnni"]),
        ("x86_64+avx512", FLOATS, "int4", ["pmaddubsw"]),
        ("x86_64+avx2", FLOATS, "int8", ["pmaddwd"]),
        ("x86_64+avx2", FLOATS, "bf16", []),
        ("aarch64+sve", BYTES, "f32", ["sdot"]),
        ("aarch64+neon", BYTES, "f32", ["portable_bytes"]),
    ],
)
def test_the_name_is_restored(target, model, precision, names, tmp_path):
    onnx.save(parse(model), path := tmp_path / "m.onnx")
    options = Options(find_target(target), precision=precision)
    text = pipelines.read(path).run(*resolving_passes(options)).text()
    assert NAME.findall(text) == names
    assert pipelines.parse(NAME.sub("", text)).text() == text
