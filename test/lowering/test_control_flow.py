"""If, Loop, Scan, and sequences inside a graph."""

import pytest
from onnx_text import check, inputs_for, parse

import kpad.backend


def test_branches_of_different_sizes():
    model = parse("""bool c, float[N,4] x, float[4,6] W => float[?,?] y { r = Relu(x)
        z = If(c) <then_branch = first () => (float[N,6] a) { a = MatMul(r, W) },
                   else_branch = second () => (float[?,4] b) { b = Concat <axis = 0> (x, r) }>
        y = Softmax(z) }""")
    check(model, {"c": True}, {"c": False}, {"c": True, "N": 20})


def test_a_branch_that_is_not_taken_checks_nothing():
    model = parse("""bool c, float[N] x => float[?] y {
        y = If(c) <then_branch = first () => (float[6] a) { r = Reshape(x, [6]) a = Neg(r) },
                   else_branch = second () => (float[N] b) { b = Abs(x) }> }""")
    compiled = check(model, {"c": False}, {"c": True, "N": 6})
    with pytest.raises(kpad.Error, match="as many elements"):
        compiled.run(None, {"c": True, "x": [1.0]})


def test_a_counted_loop_with_a_scan_output():
    model = parse("""int64 n, float[N,4] x, float[4,4] W, float[6,4] T { y, all = Loop(n, "", x) <
        body = step (int64 i, bool going, float[N,4] h) => (bool on, float[N,4] g, float[N,4] s) {
            on = Identity(going)
        m = MatMul(h, W) t = Gather(T, i) s = Add(m, t) g = Tanh(s) }> }""")
    check(model, {"n": 6}, {"n": 1, "N": 1}, tolerance=1e-4)


def test_a_loop_that_ends_itself_and_grows_its_state():
    model = parse("""bool c, float[N] x { y, sums = Loop(9, c, x) <
        body = step (int64 i, bool going, float[?] v) => (bool on, float[?] w, float s) {
            a = Abs(v) w = Concat <axis = 0> (v, a) s = ReduceSum <keepdims = 0> (a)
            on = Less(s, 50.0) }> }""")
    check(model, {"c": True}, {"c": True, "x": [0, 0, 0]}, {"c": True, "x": [99, 0, 0]})


def test_nested_bodies_that_start_from_nothing():
    model = parse("""float[0,2] start, float[S,2] x { s = Shape(x) n = Gather(s, 0)
        y = Loop(n, "", start) <
            body = step (int64 i, bool going, float[?,2] kept) => (bool on, float[?,2] next) {
            on = Identity(going) row = Gather(x, i) first = Gather(row, 0) c = Greater(first, 0.0)
            next = If(c) <
                then_branch = keep () => (float[?,2] a) {
                    u = Unsqueeze(row, [0]) a = Concat <axis = 0> (kept, u) },
                else_branch = skip () => (float[?,2] b) { b = Identity(kept) }> }> }""")
    check(model, {"S": 9}, {"S": 0})


def test_scan_along_any_axis_in_either_direction():
    model = parse("""float[N,2] first, float[N,S,2] a, float[S,2] b {
        last, forwards, backwards = Scan(first, a, b) <num_scan_inputs = 2,
            scan_input_axes = [1, 0], scan_input_directions = [0, 1],
            scan_output_axes = [-1, 0], scan_output_directions = [0, 1],
            body = step (float[N,2] s, float[N,2] p, float[2] q)
                => (float[N,2] t, float[N,2] u, float[N,2] v) {
                u = Mul(s, q) t = Add(u, p) v = Neg(t) }> }""")
    check(model, {}, {"N": 1, "S": 1})


def test_sequences_of_a_known_length():
    check(
        parse("""float[3,S] x { parts = SplitToSequence <keepdims = 0> (x)
            y1 = SequenceAt(parts, -1) n = Neg(y1) more = SequenceInsert(parts, n, 1)
            fewer = SequenceErase(more, 0) y2 = SequenceLength(fewer)
            y3 = ConcatFromSequence <axis = 1, new_axis = 1> (fewer) }""")
    )


def test_a_sequence_read_at_a_computed_position():
    model = parse("""float[3,S] x, int64 i { parts = SplitToSequence <keepdims = 0> (x)
        y = SequenceAt(parts, i) }""")
    compiled = check(model, {"i": 1}, {"i": -1})
    with pytest.raises(kpad.Error, match=r"input 'i' holds 3.*from -3 to 2"):
        compiled.run(None, inputs_for(model) | {"i": 3})


def nested_loops(depth, innermost, has_scan_outputs=False):
    body = innermost
    for k in range(depth):
        rows = f", all{k}" * has_scan_outputs
        if has_scan_outputs:
            body += f" row{k} = " + (f"ReduceSum <keepdims = 0> (all{k - 1})" if k else "Neg(r0)")
        body = f"""r{k + 1}{rows} = Loop(n, c, s{k + 1}) <
            body = step (int64 i{k}, bool c{k}, s{k}) => (on{k}, r{k}{rows.replace("all", "row")})
            {{ {body} on{k} = Identity(c{k}) }}>"""
    return parse(f"int64 n, bool c, float[2] s{depth} {{ {body} }}")


def test_nested_loops_that_grow_their_state():
    growing = "r0 = Concat <axis = 0> (s0, [1.0])"
    check(nested_loops(3, growing), {"n": 2, "c": True})
    assert kpad.backend.is_compatible(nested_loops(16, growing))  # without 2**16 trials


def test_the_limit_on_nested_loops_that_run_twice():
    with pytest.raises(kpad.Error, match="the limit is 64 copies of a body"):
        kpad.compile(nested_loops(16, "r0 = Sin(s0)", has_scan_outputs=True))


def test_updates_in_a_loop_leave_its_initial_values_alone():
    model = parse("""float[N,2] x, float[1,2] u, int64 n { r = Relu(x) a, b = Loop(n, "", r, r) <
        body = step (int64 i, bool going, float[N,2] p, float[N,2] q)
            => (bool on, float[N,2] s, float[N,2] t) {
            on = Identity(going) at = Reshape(i, [1, 1]) v = Neg(u)
            s = ScatterND(p, at, u) t = ScatterND <reduction = "add"> (q, at, v) }>
        y = Sub(a, r) }""")
    check(model, {"n": 2}, {"n": 0})


def test_a_scan_output_whose_shape_only_the_iterations_tell():
    model = parse("""int64 n, int64[1] growth, float[S,2] x { y = Loop(n, "") <
        body = step (int64 i, bool going) => (bool on, float[?,2] rows) { on = Identity(going)
            at = Unsqueeze(i, [0]) more = Mul(at, growth) last = Add(at, more) end = Add(last, [2])
            rows = Slice(x, at, end) }> }""")
    compiled = check(model, {"n": 4, "growth": [0]}, {"n": 1, "growth": [1]})
    feeds = inputs_for(model) | {"n": 2, "growth": [1]}
    with pytest.raises(kpad.Error, match=r"Loop:y.*shape changes from one iteration to the next"):
        compiled.run(None, feeds)
    assert compiled.run(None, feeds | {"n": 0})[0].shape == (0, 0, 2)


def test_lists_that_a_loop_appends_to():
    model = parse("""int64 n, float[N,4] x { none = SequenceEmpty()
        first, last, second = Loop(n, "", none, x, none) <
            body = step (int64 i, bool going, seq(float) a, float[N,4] h, seq(float) b)
                => (bool on, seq(float) c, float[N,4] g, seq(float) d) {
            on = Identity(going) g = Tanh(h) c = SequenceInsert(a, g) d = SequenceInsert(b, h) }>
        y1 = ConcatFromSequence <axis = -2, new_axis = 1> (first)
        y2 = ConcatFromSequence <axis = 0> (second)
        y3 = ConcatFromSequence <axis = -1> (second) }""")
    check(model, {"n": 4}, {"n": 1, "N": 1})


def test_the_batched_scan_of_opset_8():
    text = """float[N,2] first, float[N,S,2] x => float[N,2] last, float[N,S,2] all {
        last, all = Scan("", first, x) <num_scan_inputs = 1, directions = [1],
            body = step (float[2] s, float[2] p) => (float[2] t, float[2] u) {
                t = Sub(p, s) u = Neg(t) }> }"""
    check(parse(text, opset=8))


def test_two_loops_that_do_not_depend_on_each_other():
    loop = """{0}n = Cast <to = 7> ({0}) {0}c = Greater({0}, 0.0)
        {0}last, {0}all = Loop({0}n, {0}c, {0})
        <body = step (int64 i, bool going, float h) => (bool on, float g, float s) {{
            on = Identity(going) g = Add(h, {0}) s = Identity(h) }}> {0}y = Neg({0}all)"""
    model = parse(f"float a, float b {{ {loop.format('a')} {loop.format('b')} }}")
    check(model, {"a": 2, "b": 3}, {"a": 0, "b": 1})
