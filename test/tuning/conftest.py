import pytest
from onnx_text import parse


@pytest.fixture(scope="session")
def model():
    """Its one matmul is the kernel in version1.jsonl."""
    return parse("float[20,64] x, float[64,48] W { r = Relu(x) y = MatMul(r, W) }")
