"""A layer's mixture of experts, as two grouped matmuls over rows that are sorted by expert."""

import onnx_ir as ir

from kpad.graph.builder import ModelBuilder
from kpad.graph.experts import grouped_matmul, route
from kpad.graph.notes import EXACT, IN_RANGE
from kpad.llm.description import Experts
from kpad.llm.expert_names import ExpertMatrices, expert_names
from kpad.llm.layers import Layers


def add_experts(layers: Layers, experts: Experts, x: ir.Value) -> ir.Value:
    g, config = layers.g, layers.config
    names = expert_names(config, experts, layers.tensors, f"{g.prefix}")
    normed = layers.norm(x, "post_attention_layernorm")
    scores = layers.linear(normed, config.width, {names.router: experts.count}, bias=False)
    g.graph[-1].metadata_props[EXACT] = "true"  # a small error would choose another expert
    routing = route(g, scores, experts.chosen, experts.normalizes)

    def product(rows: ir.Value, matrices: ExpertMatrices) -> ir.Value:
        shape = matrices.shape
        if matrices.whole:
            weights = layers.weight([matrices.whole], shape[:1], *shape[1:])
        else:
            keys = [key for own in matrices.parts for key in own]
            weights = layers.weight(keys, [matrices.part_rows] * len(keys), shape[2], shape=shape)
        return grouped_matmul(g, rows, g.Transpose(weights, perm=[0, 2, 1]), routing.experts)

    both = product(_rows(g, normed, routing.tokens), names.gate_up)
    results = product(layers.gated(both, experts.width), names.down)
    weighted = g.Mul(_rows(g, results, routing.places), g.Unsqueeze(routing.shares, [2]))
    return g.Add(x, g.ReduceSum(weighted, [1], keepdims=0))


def _rows(g: ModelBuilder, x: ir.Value, indices: ir.Value) -> ir.Value:
    rows = g.Gather(x, indices)
    g.graph[-1].metadata_props[IN_RANGE] = "true"
    return rows
