"""The buffers that a device keeps for reuse."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx_text import parse
from support import needs_device

import kpad
from kpad.runtime import devices

MB = 1 << 20
FILL = "int64[1] n { y = ConstantOfShape <value = uint8[1] {7}> (n) }"


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(devices, "_KEPT_BYTES", MB)
    monkeypatch.setattr(devices, "_SECONDS_BETWEEN_COUNTS", 0)


def allocated(device):
    totals = device.allocator.statistics
    return totals["host_bytes_allocated"] + totals["device_bytes_allocated"]


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=needs_device("cuda"))])
def test_sizes_from_data_do_not_fill_it(target):
    model = kpad.compile(parse(FILL), target, threads=1)
    device = model._start()._device
    device.trim()
    before = device._held()
    for step in range(30):
        size = MB + 4096 * step
        assert_array_equal(model.run(None, {"n": [size]})[0], np.full(size, 7))
        assert device._held() - before < 4 * MB


def test_models_that_take_turns_keep_their_buffers():
    calls = [(kpad.compile(parse(FILL), threads=1), size) for size in (3 * MB, 5 * MB)]
    device, totals = devices.get_device("local", 1), []
    device.trim()
    for _ in range(8):
        for model, size in calls:
            model.run(None, {"n": [size]})
        totals.append(allocated(device))
    assert totals[-1] - totals[3] < MB


def test_a_tensor_that_cannot_be_allocated_fails_the_call():
    model = kpad.compile(parse(FILL), threads=1)
    with pytest.raises(kpad.Error, match="there is not enough memory"):
        model.run(None, {"n": [1 << 47]})
    assert model.run(None, {"n": [2]})[0].tolist() == [7, 7]
