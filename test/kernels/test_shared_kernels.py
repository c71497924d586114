"""Steps and lookups that differ only in a few numbers take one kernel."""

import numpy as np
import pytest
from onnx_text import check, parse

STEPS = 20


def each(text, separator=" "):
    return separator.join(text.format(n=n, next=n + 1, rows=70 + n) for n in range(STEPS))


MODELS = {
    "slices": f"""float[N,{STEPS},16] x, float[N,16] h0 {{
        {
        each(
            "x{n} = Gather <axis = 1> (x, {n}) a{n} = MatMul(h{n}, w) s{n} = Add(a{n}, x{n})"
            " h{next} = Tanh(s{n})"
        )
    } }}""",
    "scalars": f"""float[N,16] h0 {{
        {
        each(
            "a{n} = MatMul(h{n}, w) t{n} = Tanh(a{n}) s{n} = Mul(t{n}, 0.{rows})"
            " h{next} = Add(s{n}, h{n})"
        )
    } }}""",
    "tables": f"""{each("int64[N] id{n}, float[{rows},16] T{n}", ", ")} {{
        {each("row{n} = Gather(T{n}, id{n})")} }}""",
    "columns": f"""int64[N,{STEPS}] ids, {each("float[{rows},16] T{n}", ", ")} {{
        {each("id{n} = Gather <axis = 1> (ids, {n}) row{n} = Gather(T{n}, id{n})")}
        y = Concat <axis = 1> ({each("row{n}", ", ")}) }}""",
}


@pytest.mark.parametrize("name", MODELS)
def test_the_kernels_do_not_grow_with_the_steps(name):
    w = np.random.default_rng(0).standard_normal((16, 16), np.float32) / 8
    compiled = check(parse(MODELS[name], w=w))
    assert len({dispatch.kernel for dispatch in compiled._artifact.dispatches}) <= 4


def test_each_table_keeps_its_own_end():
    last_rows = {f"id{n}": [69 + n, -1, -70 - n] for n in range(STEPS)}
    check(parse(MODELS["tables"]), last_rows)
