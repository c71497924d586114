import numpy as np
from onnx_text import check, inputs_for, parse

import kpad


def test_every_size_is_dynamic():
    model = parse("float[N,M,K] a, float[N,K,P] b { y = MatMul(a, b) }")
    sizes = [(1, 1, 1), (5, 0, 3), (0, 4, 3), (13, 17, 65), (150, 1100, 130)]
    check(model, *({"M": m, "K": k, "P": p} for m, k, p in sizes))


def test_vectors_and_transposed_operands():
    check(
        parse("""float[70] v, float[33,70] a, float[70,19] W, float[70,33] t, float[1,1] one,
        float[1,1] U {
        column = MatMul(a, v) row = MatMul(v, W) dot = MatMul(v, v) tiny = MatMul(one, U)
        both = Gemm <transA = 1, transB = 1> (t, a) }""")
    )


def test_an_epilogue_may_transpose_and_change_the_type():
    check(
        parse("""float[N,14,24] x, float[24,40] W {
        m = MatMul(x, W) r = Reshape(m, [0, 14, 5, 8]) t = Transpose <perm = [0, 2, 3, 1]> (r)
        y = Greater(t, 0.5) }""")
    )


def test_the_result_does_not_depend_on_the_threads():
    model = parse("float[M,600] x, float[600,200] W { m = MatMul(x, W) y = Softmax(m) }")
    models = [kpad.compile(model, threads=threads) for threads in (1, 2, 5)]
    for rows in (1, 20, 333):
        first, *others = (each.run(None, inputs_for(model, M=rows)) for each in models)
        for other in others:
            np.testing.assert_array_equal(other, first)
