import pytest
from onnx_text import parse


@pytest.fixture(scope="session")
def model():
    """Its one matmul is the kernel in version1.jsonl."""
    return parse("float[20,64] x, float[64,48] W { r = Relu(x) y = MatMul(r, W) }")


@pytest.fixture(autouse=True)
def one_batch_in_a_round(monkeypatch):
    """Else a test would compile more on a machine with more cores."""
    monkeypatch.setattr("kpad.tuning.laboratory._MOST_BUILDERS", 1)
