"""Inputs and outputs that stay on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_text import parse
from support import needs_device

import kpad

MODEL = parse("float[N,8] x, int32[N] i, float[5,8] T { y = Add(x, x) g = Gather(T, i) }")
X, INDICES = np.arange(24, dtype=np.float32).reshape(3, 8), np.array([4, 0, 1], np.int32)
EACH_GPU = [pytest.param(name, marks=needs_device(name)) for name in ("cuda", "rocm", "vulkan")]


@pytest.mark.parametrize("target", EACH_GPU)
def test_an_output_is_fed_back_without_leaving_the_device(target):
    model = kpad.compile(MODEL, target)
    [once] = model.run(["y"], {"x": X, "i": INDICES}, on_device=True)
    [twice] = model.run(["y"], {"x": once, "i": INDICES}, on_device=True)
    assert not isinstance(twice, np.ndarray)
    assert (twice.shape, twice.dtype) == (X.shape, X.dtype)
    np.testing.assert_array_equal(np.asarray(once), 2 * X)
    np.testing.assert_array_equal(np.asarray(twice), 4 * X)
    on_cpu = kpad.compile(MODEL).run(["y"], {"x": twice, "i": INDICES}, on_device=True)
    np.testing.assert_array_equal(np.from_dlpack(on_cpu[0]), 8 * X)
    with pytest.raises(kpad.Error, match="input 'i' has type float32; the model takes int32"):
        model.run(None, {"x": once, "i": twice})


@pytest.mark.parametrize("target", EACH_GPU)
def test_calls_from_other_threads(target):
    model = kpad.compile(MODEL, target)

    def call(n):
        return model.run(["y"], {"x": X[: n % 3 + 1] + n, "i": INDICES[: n % 3 + 1]})[0]

    with ThreadPoolExecutor(4) as pool:
        for n, y in enumerate(pool.map(call, range(40))):
            np.testing.assert_array_equal(y, 2 * (X[: n % 3 + 1] + n))


@needs_device("cuda")
def test_tensors_are_shared_with_pytorch():
    torch = pytest.importorskip("torch")
    model = kpad.compile(MODEL, "cuda")
    x, indices = torch.from_numpy(X).cuda(), torch.from_numpy(INDICES).cuda()
    [y] = model.run(["y"], {"x": x, "i": indices}, on_device=True)
    shared = torch.from_dlpack(y)
    assert shared.is_cuda and torch.equal(shared, 2 * x)
    shared += 1
    torch.cuda.synchronize()
    np.testing.assert_array_equal(np.asarray(y), 2 * X + 1)

    misaligned = torch.arange(25.0).cuda()[1:].reshape(3, 8)
    np.testing.assert_array_equal(model.run(["y"], {"x": misaligned, "i": indices})[0], 2 * X + 2)
    with pytest.raises(kpad.Error, match=r"input 'x' cannot be shared .* contiguous"):
        model.run(None, {"x": x.T.contiguous().T, "i": indices})
    with pytest.raises(kpad.Error, match="input 'i' holds 5, but it indexes a table of 5 rows"):
        model.run(None, {"x": x, "i": indices + 1})


@needs_device("cuda")
def test_work_queued_on_another_stream_is_waited_for():
    torch = pytest.importorskip("torch")
    model, x = kpad.compile(MODEL, "cuda"), torch.zeros(3, 8).cuda()
    model.run(None, {"x": x, "i": INDICES})
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x += 1
        assert (model.run(["y"], {"x": x, "i": INDICES})[0] == 2).all()
