from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator
from runtime.programs import TYPES, lookup_feeds, lookup_result, program

from kpad.runtime.artifact import write_artifact

X = np.random.default_rng(0).standard_normal((7, 64), np.float32)


def test_compile_then_run(kpad_command, mlp):
    assert "wrote my [bold]mlp.kpad" in kpad_command("compile", mlp)
    np.save("a=b.npy", X)
    [expected] = ReferenceEvaluator(str(mlp)).run(None, {"x": X})
    for model in (mlp, "my [bold]mlp.kpad"):
        printed = kpad_command("run", model, "--input", "x=a=b.npy", "--output", "out.npz")
        assert printed == "y: float32[7, 10]\n"
        assert_allclose(np.load("out.npz")["y"], expected, atol=1e-5)


def test_seeded_inputs_follow_the_given_ones(kpad_command):
    write_artifact(program("lookup"), Path("lookup"))
    feeds = lookup_feeds(5)
    np.save("ids.npy", feeds["ids"])
    printed = kpad_command("run", "lookup", "--input", "ids=ids.npy", "--output", "out.npz")
    assert "seeded input x: float32[5, 4]" in printed
    outputs = np.load("out.npz")
    assert_allclose(outputs["y"], lookup_result({**feeds, "x": -outputs["file"]}), atol=1e-5)

    printed = kpad_command("run", "lookup", "--shape", "x=300x4", "--threads", "1")
    assert "y: float32[300, 4]" in printed
    assert printed == kpad_command("run", "lookup", "--shape", "x=300x4")


def test_every_element_type_passes_through_files(kpad_command):
    write_artifact(program("squares"), Path("squares.kpad"))
    kpad_command("run", "squares.kpad")
    for name in TYPES:
        np.save(name, np.array([0, 3]).astype(name))
    inputs = [f"{name}={name}.npy" for name in TYPES]
    kpad_command("run", "squares.kpad", "--input", *inputs, "--output", "out.npz")
    for name in TYPES:
        assert_array_equal(np.load("out.npz")[name].view(name), np.array([0, 9]).astype(name))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--input", "z=x.npy"], "no input 'z'"),
        (["--input", "x.npy"], "not like NAME=FILE.npy"),
        (["--input", "x=missing.npy"], "missing.npy: cannot read it"),
        (["--input", "x=cut.npy"], "cut.npy: not a whole .npy file"),
        (["--input", "x=lookup.kpad"], "not a whole .npy file"),
        (["--input", "x=objects.npy"], "not a whole .npy file of numbers"),
        (["--input", "x=doubles.npy"], "has type float64"),
        (["--input", "x=x.npy", "--input", "x=x.npy"], "names 'x' twice"),
        (["--input", "x=x.npy", "--shape", "x=4x4"], "--shape says [4, 4]"),
        (["--input", "x=x.npy", "--shape", "ids=4"], "they must agree"),
        (["--shape", "x=3x5"], "the model takes [n, 4]"),
        (["--shape", "z=3"], "no input 'z'"),
        (["--shape", "x=13x4"], "13 rows; too many"),
        (["--shape", "x=9999999999999999x4"], "does not fit in memory"),
        (["--padding", "never"], "compiled already"),
        (["--output", "missing/out.npz"], "there is no folder missing"),
        (["--output", "lookup.kpad"], "would overwrite the model"),
    ],
)
def test_a_bad_run_keeps_the_output(kpad_command, arguments, message):
    write_artifact(program("lookup"), Path("lookup.kpad"))
    np.save("x.npy", np.ones((3, 4), np.float32))
    np.save("doubles.npy", np.ones((3, 4)))
    np.save("objects.npy", np.array([{}]))
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-5])
    Path("out.npz").write_text("old")
    assert message in kpad_command("run", "lookup.kpad", "--output=out.npz", *arguments, status=1)
    assert Path("out.npz").read_text() == "old"


@pytest.mark.parametrize("option", ["--shape=x", "--shape=x=1x-2", "--threads=0", "--padding=no"])
def test_malformed_options(kpad_command, mlp, option):
    assert option.split("=")[0] in kpad_command("run", mlp, option, status=2).splitlines()[-1]


@pytest.mark.parametrize("command", ["compile", "optimize"])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing.onnx", "No such file"),
        ("folder.onnx", "Is a directory"),
        ("empty.onnx", "empty"),
        ("cut.onnx", "truncated"),
        ("picture.png", "not an ONNX model"),
        ("external.onnx", "weights.bin"),
    ],
)
def test_a_bad_model_keeps_the_output(kpad_command, mlp, command, name, message):
    Path("folder.onnx").mkdir()
    Path("empty.onnx").touch()
    Path("cut.onnx").write_bytes(mlp.read_bytes()[:9000])
    Path("picture.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(range(256)))
    onnx.save(onnx.load(mlp), "external.onnx", save_as_external_data=True, location="weights.bin")
    Path("weights.bin").unlink()
    Path("out").write_text("old")
    error = kpad_command(command, name, "-o", "out", status=1).splitlines()[-1]
    assert name in error
    assert message in error
    assert Path("out").read_text() == "old"


def test_an_unsupported_op_is_named(kpad_command, mlp):
    model = onnx.load(mlp)
    model.graph.node[0].op_type = "Levitate"
    onnx.save(model, "odd.onnx")
    error = kpad_command("compile", "odd.onnx", status=1)
    assert all(word in error for word in ("odd.onnx", "first", "Levitate"))
    assert not Path("odd.kpad").exists()
