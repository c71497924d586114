import gc
import multiprocessing
import threading
import time

import numpy as np
import pytest
from onnx_text import inputs_for, parse
from support import assert_close, run_onnxruntime

import kpad

MODEL = parse("float[64,256] x, float[256,256] W { m = MatMul(x, W) y = Softmax(m) }")
FEEDS = inputs_for(MODEL)


def members():
    return {thread for thread in threading.enumerate() if thread.name == "kpad"}


def test_members_rest_between_calls_and_end_with_their_model():
    others = members()
    model = kpad.compile(MODEL, threads=3)
    own = members() - others
    assert len(own) == 2
    for _ in range(3):
        assert_close(model.run(None, FEEDS), run_onnxruntime(MODEL, FEEDS))
        while not all(member.is_resting for member in own):
            time.sleep(0.01)
    del model
    gc.collect()
    for member in own:
        member.join(timeout=60)
        assert not member.is_alive()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_a_team_of_its_own():
    model = kpad.compile(MODEL, threads=2)
    [expected] = model.run(None, FEEDS)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(model.run(None, FEEDS)[0], expected)
    )
    child.start()
    child.join(timeout=120)
    assert child.exitcode == 0
