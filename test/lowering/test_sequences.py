"""Sequences whose length, or whose tensors' shapes, only run time tells."""

import time

import numpy as np
import pytest
from onnx_text import check, inputs_for, parse

import kpad


def test_a_split_along_a_dynamic_axis():
    model = parse("""float[N,S,2] x, int64 i, int64 size {
        rows = SplitToSequence <axis = 1, keepdims = 0> (x) count = SequenceLength(rows)
        row = SequenceAt(rows, i) stacked = ConcatFromSequence <axis = -1, new_axis = 1> (rows)
        chunks = SplitToSequence <axis = 1> (x, size) last = SequenceAt(chunks, -1)
        joined = ConcatFromSequence <axis = 1> (chunks) }""")
    compiled = check(
        model, {"i": -5, "size": 2}, {"i": 36, "S": 37, "size": 2}, {"i": 0, "S": 1, "size": 4}
    )
    for change, message in [
        ({"i": 5}, "SequenceAt:row.*out of range"),
        ({"i": -(2**40)}, "SequenceAt:row.*out of range"),
        ({"size": 0}, "SplitToSequence:chunks.*positive"),
    ]:
        with pytest.raises(kpad.Error, match=message):
            compiled.run(None, inputs_for(model) | change)


def test_a_split_by_a_list_of_dynamic_length():
    model = parse("""float[S,3] x, int64[N] sizes { parts = SplitToSequence(x, sizes)
        second = SequenceAt(parts, 1) fewer = SequenceErase(parts, 0)
        y = ConcatFromSequence <axis = 0> (fewer) }""")
    compiled = check(model, {"sizes": [1, 3, 1]}, {"sizes": [2, 0, 0, 3]})
    for sizes in ([1, 1], [6, -1], [3, 2**40]):
        with pytest.raises(kpad.Error, match=r"SplitToSequence:parts.*add up"):
            compiled.run(None, inputs_for(model) | {"sizes": sizes})


def test_each_column_repeated_its_own_number_of_times():
    model = parse("""float[2,N] x, int64[N] counts { columns = SplitToSequence <axis = 1> (x)
        n = SequenceLength(columns) none = SequenceEmpty()
        pieces = Loop(n, "", none) <body = step (int64 i, bool c, seq(float) before)
            => (bool on, seq(float) after) { on = Identity(c) column = SequenceAt(columns, i)
            count = Gather(counts, i) listed = Unsqueeze(count, [0])
            size = Concat <axis = 0> ([2], listed) copies = Expand(column, size)
            after = SequenceInsert(before, copies) }>
        y = ConcatFromSequence <axis = 1> (pieces) }""")
    check(model, {"counts": [0, 40, 1]}, {"N": 101}, {"N": 1, "counts": [0]})


def test_a_loop_that_reads_and_edits_its_list():
    model = parse("""int64 n, float[N] x, float[S] z { start = SequenceConstruct(x, z)
        end = Loop(n, "", start) <body = step (int64 i, bool c, seq(float[?]) a)
            => (bool on, seq(float[?]) b) { on = Identity(c) last = SequenceAt(a, -1)
            first = SequenceAt(a, 0) t = Tanh(last) longer = Concat <axis = 0> (first, [1.0])
            more = SequenceInsert(a, t, i) most = SequenceInsert(more, longer)
            b = SequenceErase(most, 1) }>
        popped = SequenceErase(end) other = SequenceInsert(popped, x)
        y = ConcatFromSequence <axis = 0> (end) w = ConcatFromSequence <axis = 0> (other) }""")

    def with_lists(_, feeds):  # ONNX Runtime takes the tensors for one size, and fails
        tensors = [feeds["x"], feeds["z"]]
        for i in range(feeds["n"]):
            longer = np.append(tensors[0], np.float32(1))
            tensors.insert(i, np.tanh(tensors[-1]))
            tensors.append(longer)
            del tensors[1]
        return [np.concatenate(tensors), np.concatenate([*tensors[:-1], feeds["x"]])]

    check(model, {"n": 0}, {"n": 1}, {"n": 19}, {"n": 2, "N": 0}, reference=with_lists)


def test_lists_that_grow_from_the_same_one():
    model = parse("""float[N] x, float[S] z { rows = SplitToSequence(x)
        common = SequenceInsert(rows, z) a = SequenceInsert(common, x)
        minus = Neg(z) b = SequenceInsert(common, minus)
        ya = ConcatFromSequence <axis = 0> (a) yb = ConcatFromSequence <axis = 0> (b) }""")
    check(model, {"N": 11, "S": 2}, {"N": 1})


def test_appending_takes_linear_time():
    model = parse("""int64 n, float[S] x { none = SequenceEmpty()
        pieces = Loop(n, "", none) <body = step (int64 i, bool c, seq(float) before)
            => (bool on, seq(float) after) { on = Identity(c) odd = Mod(i, 2)
            start = Unsqueeze(odd, [0]) piece = Slice(x, start, [9999])
            after = SequenceInsert(before, piece) }>
        y = ConcatFromSequence <axis = 0> (pieces) }""")
    check(model, {"n": 3})
    compiled, spent = kpad.compile(model, threads=1), []
    for n in (500, 4000):
        start = time.process_time()
        compiled.run(None, {"n": n, "x": np.ones(256, "f")})
        spent.append(time.process_time() - start)
    assert spent[1] < 30 * spent[0]  # copying the list at each step gives more than 64


def test_a_list_that_a_branch_adds_to():
    model = parse("""float[S,2] x { s = Shape(x) n = Gather(s, 0) none = SequenceEmpty()
        kept = Loop(n, "", none) <body = step (int64 i, bool c, seq(float) a)
            => (bool on, seq(float) b) { row = Gather(x, i) first = Gather(row, 0)
            is_kept = Greater(first, 0.0)
            b = If(is_kept) <then_branch = keep () => (seq(float) p) { p = SequenceInsert(a, row) },
                             else_branch = skip () => (seq(float) q) { q = Identity(a) }>
            count = SequenceLength(b) on = Less(count, 12) }>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (kept) }""")
    compiled = check(model, {"S": 9}, {"S": 53})
    with pytest.raises(kpad.Error, match=r"ConcatFromSequence:y.*empty"):
        compiled.run(None, {"x": -np.ones((3, 2), "f")})


def test_a_map_over_a_sequence():
    model = parse("""float[S,2] x, float[2] w { parts = SplitToSequence(x, 2)
        mapped = SequenceMap <body = each (float[?,2] p, float[2] q) => (float[?,2] r) {
            r = Mul(p, q) }> (parts, w)
        y = ConcatFromSequence <axis = 0> (mapped) }""")
    check(model, {"S": 5}, {"S": 2})


def test_tensors_that_cannot_be_concatenated():
    model = parse("""float[S,2] x { parts = SplitToSequence(x, 2)
        y = ConcatFromSequence <axis = 1> (parts) }""")
    compiled = check(model, {"S": 6})
    with pytest.raises(kpad.Error, match=r"ConcatFromSequence:y.*sizes of its tensors differ"):
        compiled.run(None, inputs_for(model, S=5))


@pytest.mark.parametrize("rows", ["3", "N"])
def test_unbind_as_pytorch_writes_it(rows):
    model = parse(f"""float[{rows},2] x {{
        parts = SplitToSequence <keepdims = 0> (x, 1) y = SequenceAt(parts, -1) }}""")
    check(model, reference=lambda _, feeds: [feeds["x"][-1]])


def test_repeat_interleave_as_pytorch_writes_it():
    model = parse("""float[N,2] x, int64[N] counts => float[?,2] y { n = Shape(counts)
        ones = ConstantOfShape <value = int64[1] {1}> (n) each = SplitToSequence(counts, ones)
        rows = SplitToSequence(x, ones) none = SequenceEmpty()
        pieces = Loop(n, "", none) <body = step (int64[1] i, bool c, seq(float) before)
            => (bool on, seq(float) after) { on = Identity(c) count = SequenceAt(each, i)
            row = SequenceAt(rows, i) size = Concat <axis = 0> (count, [2])
            copies = Expand(row, size) after = SequenceInsert(before, copies) }>
        y = ConcatFromSequence <axis = 0> (pieces) }""")
    compiled = check(model, {"counts": [2, 0, 3]}, reference=_repeated)
    with pytest.raises(kpad.Error, match=r"SplitToSequence:rows.*add up"):
        compiled.run(None, inputs_for(model) | {"counts": [1, 1]})


def _repeated(_, feeds):
    return [np.repeat(feeds["x"], feeds["counts"], axis=0)]
