"""Each thread gets a slot of the kernels' scratch memory."""

import re

import numpy as np
from c_programs import run_in_c
from onnx_text import inputs_for, parse
from support import assert_close, run_onnxruntime

import kpad
from kpad.emit.files import write_files
from kpad.runtime.devices import get_device

PRODUCT = parse("float[200,700] a, float[700,300] b { y = MatMul(a, b) }")


def slot_size(artifact, folder):
    write_files(artifact, "c", folder / "source.c")
    source = (folder / "source.c").read_text()
    assert re.search(r"\{DISPATCH, .*, \{0\}, \d+\}", source)  # threads divide its work
    return int(re.search(r"\.scratch_size = (\d+)", source)[1])


def test_in_c_and_in_python(tmp_path):
    model, feeds = kpad.compile(PRODUCT, threads=1), inputs_for(PRODUCT)
    assert (size := slot_size(model._artifact, tmp_path)) > 0
    run = run_in_c(model._artifact, tmp_path)
    for threads in (1, 3):
        assert_close(run(feeds, threads), run_onnxruntime(PRODUCT, feeds))

    (device := get_device("local", 1)).trim()
    before = device._held()
    shared = kpad.compile(PRODUCT, threads=3)
    assert device._held() - before >= 3 * size
    assert np.array_equal(shared.run(None, feeds), model.run(None, feeds))
