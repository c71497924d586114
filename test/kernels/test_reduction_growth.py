"""A reduction inside a kernel is computed once, and not again for each element that reads it."""

import time

import pytest
from onnx_text import check, inputs_for, parse

# Each branch has an input of its own, so that nothing is shared and stored.
MODEL = """float[{dims}] a, float[{dims}] b, float[{dims}] c, float[{dims}] d, float[{dims}] e,
    float[{dims}] f, int32[{dims}] g {{
    index = ArgMax <axis = {axis}> (a)
    mean = ReduceMean(b, [{axis}]) off = Sub(b, mean) square = Mul(off, off)
    variance = ReduceMean(square, [{axis}])
    log = ReduceLogSumExp(c, [{axis}])
    hard = Hardmax <axis = {axis}> (d)
    top = ReduceMax(e, [{axis}]) below = Sub(e, top) turned = Transpose(below)
    soft = Softmax <axis = {axis}> (f) flags = Greater(soft, 0.001)
    any = ReduceMax(flags, [{axis}])
    last = ArgMin <axis = {axis}, select_last_index = 1> (g) }}"""


@pytest.mark.parametrize(("dims", "axis"), [("N,S", 1), ("S,N", 0)])
def test_work_grows_with_the_length_of_the_axis(dims, axis):
    model = parse(MODEL.format(dims=dims, axis=axis))
    compiled = check(model, {"N": 19, "S": 131}, {"N": 1, "S": 1}, {"N": 8, "S": 7})

    def cpu_seconds(length):
        feeds, start = inputs_for(model, N=9, S=length), time.thread_time()
        compiled.run(None, feeds)
        return time.thread_time() - start

    short, long = (min(cpu_seconds(length) for _ in range(3)) for length in (1000, 32000))
    assert long < 6 * 32 * short
