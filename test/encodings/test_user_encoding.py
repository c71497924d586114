"""An encoding that implements only the interfaces, and inherits nothing from kpad."""

from dataclasses import dataclass, replace
from typing import ClassVar

import pytest
from mlir_graphs import Graph, poisoned

import kpad
from kpad import pipelines
from kpad.encodings import Contraction, ResolvedMatmulK, Serializable, register_encoding


@register_encoding
@dataclass(frozen=True)
class OddRows:
    name: ClassVar[str] = "test.odd_rows"
    is_resolved: ClassVar[bool] = False

    reduction_dims: tuple[int, ...]
    extra: int = 3

    @classmethod
    def from_fields(cls, fields):
        return cls(fields["k_dims"], fields.get("extra", 3))

    def fields(self):
        return {"k_dims": self.reduction_dims, "extra": self.extra}

    def with_reduction_dims(self, dims):
        return replace(self, reduction_dims=dims)

    def with_layout(self, layout):
        return ResolvedMatmulK(replace(layout, gap=self.extra))

    layout = None

    def storage_size(self, shape, element_bytes):
        raise kpad.Error("not resolved")


PIPELINE = poisoned("cpu").replace(
    "kpad-set-encodings", "kpad-set-encodings{encoding=test.odd_rows}"
)


@pytest.fixture(scope="module")
def graph():
    g = Graph()
    g.output(g.matmul(g.merge(g.shift(g.input([2, 5, 8])), 0), g.constant([8, 20])))
    return g


def test_it_is_propagated_fused_resolved_and_run(graph):
    assert isinstance(OddRows((0,)), Serializable) and isinstance(OddRows((0,)), Contraction)
    module = pipelines.parse(graph.text())
    fused = str(module.run(PIPELINE.until("kpad-fuse-encodings")))
    assert "region -> (tensor<2x5x8xf32, #test.odd_rows<{k_dims = [2], extra = 3}>>)" in fused
    assert "tensor<2x5x11xf32>" in str(module.run(PIPELINE))
    graph.check(module.compile(PIPELINE, threads=1))


def test_a_layout_that_loses_elements_is_refused(graph):
    encoded = pipelines.parse(graph.text()).run(PIPELINE.until("kpad-set-encodings"))
    shrinking = pipelines.parse(str(encoded).replace("extra = 3", "extra = -1"))
    with pytest.raises(kpad.Error, match="cannot make a tensor smaller"):
        shrinking.run("kpad-resolve-encodings")
