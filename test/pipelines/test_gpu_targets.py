"""A transformer block, with encodings on: compiled for each GPU, and run where Vulkan is."""

import pytest
from mlir_graphs import Graph, poisoned
from support import needs_device

from kpad.pipelines import parse


def transformer_block(width, dynamic_axis=1):
    g, heads = Graph(), 4
    x = g.softmax(g.input([2, 9, width], dynamic=[dynamic_axis]))
    q, k, v = (g.split(g.matmul(x, g.constant([width, 128])), 2, 128 // heads) for _ in "qkv")
    weights = g.softmax(g.einsum("bshd,bthd->bhst", q, k))
    mixed = g.merge(g.transpose(g.einsum("bhst,bthd->bhsd", weights, v), [0, 2, 1, 3]), 2)
    hidden = g.shift(g.matmul(mixed, g.constant([128, width])))
    g.output(g.matmul(hidden, g.constant([width, 64])))
    return g


@pytest.mark.parametrize(
    ("target", "width", "shape"),
    [("cuda{target=cuda:sm_75}", 250, (2, None, 64)), ("rocm", 256, (None, 9, 64))],
)
def test_compiles_with_padding(target, width, shape):
    """A dynamic length would take ROCm half a minute. gpu/test_assembly.py covers one."""
    module = parse(transformer_block(width, shape.index(None)).text())
    assert "x288xf32" in str(module.run(target))
    assert module.compile(target).outputs[0].shape == shape


@needs_device("vulkan")
def test_runs_on_vulkan():
    graph = transformer_block(256)
    module = parse(graph.text())
    assert "x288xf32" in str(module.run("vulkan"))
    model = module.compile(poisoned("vulkan"))
    graph.check(model)
