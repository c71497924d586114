import numpy as np
import pytest
from onnx_text import check, parse

from kpad.passes.winograd import transforms


@pytest.mark.parametrize("padding", ["auto", "always"])
def test_kinds_of_convolution(padding):
    model = parse("""float[N,8,13,S] x, float[20,8,1,1] P, float[6,8,5,3] K, float[12,2,3,3] G,
        float[8,1,3,3] D, float[2,1,6,6] one, float[5,1,2,2] O {
        pointwise = Conv <strides = [2, 2]> (x, P)
        dilated = Conv <dilations = [2, 1], pads = [1, 0, 2, 1]> (x, K)
        grouped = Conv <group = 4, strides = [1, 2]> (x, G)
        depthwise = Conv <group = 8, pads = [1, 1, 1, 1]> (x, D)
        e = Exp(one) single = Conv(e, O) }""")
    check(model, {"S": 9}, padding=padding)


@pytest.mark.parametrize("side", [2, 4])
def test_winograd_matrices_give_a_correlation(side):
    image, filters, result = transforms(side)
    random = np.random.default_rng(0)
    signal, taps = random.normal(size=side + 2), random.normal(size=3)
    product = (image @ signal) * (filters @ taps)
    np.testing.assert_allclose(result @ product, np.correlate(signal, taps), atol=1e-10)


@pytest.mark.parametrize(
    "image, pads, planes", [("N,128,15,18", 1, "6x6x"), ("1,264,9,8", 0, "4x4x")]
)
def test_winograd_with_partial_tiles_and_an_epilogue(image, pads, planes):
    channels = image.split(",")[1]
    model = parse(f"""float[{image}] x, float[{channels},{channels},3,3] W, float[{channels}] B {{
        c = Conv <pads = [{pads}, {pads}, {pads}, {pads}]> (x, W, B) y = Relu(c) }}""")
    compiled = check(model, {"N": 2}, tolerance=2e-5)
    [operands] = [d.operands for d in compiled._artifact.dispatches if d.operands]
    assert operands[1].startswith(planes)


def test_winograd_at_dynamic_image_sizes():
    model = parse("""float[N,128,H,S] x, float[128,128,3,3] W {
        pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)
        c = Conv <pads = [1, 0, 1, 0]> (pooled, W) y = Relu(c) }""")
    runs = [{"N": 2, "H": 19, "S": 26}, {"N": 1, "H": 2, "S": 12}]
    compiled = check(model, *runs, tolerance=3e-5)
    [operands] = [d.operands for d in compiled._artifact.dispatches if d.operands]
    assert operands[1].startswith("6x6x")
