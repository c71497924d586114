"""What `graph.py` computes, in NumPy, a layer at a time over all the passages."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import TypeAlias

import numpy as np

from kpad.base.weights import Array
from kpad.llm.description import Config, Experts
from kpad.llm.expert_names import ExpertMatrices, expert_names
from kpad.llm.rounding.workers import Workers, cuts
from kpad.llm.tensors import Tensors, table_names

# It takes matrices by key and the rows that they are about to multiply, and gives the matrix to
# use for them all, stacked. A tensor that holds all the experts comes once for each, in order.
Visit: TypeAlias = Callable[[dict[str, Array], Array], Array]

_ELEMENTS_AT_ONCE = 1 << 16  # their temporaries stay in the cache
_QUERIES_AT_ONCE = 128


class Forward:
    def __init__(
        self,
        config: Config,
        tensors: Tensors,
        passages: Sequence[Sequence[int]],
        workers: Workers,
        visit: Visit,
    ) -> None:
        self._config, self._tensors, self._workers, self._visit = config, tensors, workers, visit
        self._tokens = np.concatenate(passages)
        ends = accumulate(map(len, passages), initial=0)
        self._passages = [slice(*both) for both in pairwise(ends)]
        self._prefix = ""

    def layers(self) -> Iterator[Array]:
        """Yields each layer's result, as f32[token, feature]."""
        c = self._config
        table = table_names(c, self._tensors)[0]
        x = self._read(table, c.vocabulary, c.width)[self._tokens].astype(np.float32)
        x *= c.embedding_scale
        for layer in range(c.layers):
            self._prefix = f"model.layers.{layer}"
            x = x + self._attention(x, layer)
            experts = c.experts_in(layer)
            x = x + (self._experts(x, experts) if experts else self._mlp(x))
            yield x

    def _attention(self, x: Array, layer: int) -> Array:
        c = self._config
        heads = self._linear(self._norm(x, "input_layernorm"), c.qkv_widths, c.qkv_bias)
        heads = heads.reshape(len(x), -1, c.head_size)
        query, key, value = np.split(heads, [c.heads, c.heads + c.kv_heads], axis=1)
        if c.head_norms:
            query, key = self._norm(query, "self_attn.q_norm"), self._norm(key, "self_attn.k_norm")
        mixed = np.empty(query.shape, np.float32)

        def attend(rows: slice) -> None:
            rotated = (_rotate(c, layer, each[rows]) for each in (query, key))
            mixed[rows] = _attend(c, layer, next(rotated), next(rotated), value[rows])

        self._workers.each(attend, self._passages)
        y = self._linear(mixed.reshape(len(x), -1), {"self_attn.o_proj": c.width}, c.output_bias)
        return self._norm(y, "post_attention_layernorm") if c.output_norms else y

    def _mlp(self, x: Array) -> Array:
        c = self._config
        before = "pre_feedforward_layernorm" if c.output_norms else "post_attention_layernorm"
        hidden = self._gated(self._linear(self._norm(x, before), c.gate_up_widths, c.mlp_bias))
        y = self._linear(hidden, {"mlp.down_proj": c.width}, c.mlp_bias)
        return self._norm(y, "post_feedforward_layernorm") if c.output_norms else y

    def _experts(self, x: Array, experts: Experts) -> Array:
        names = expert_names(self._config, experts, self._tensors, self._prefix)
        normed = self._norm(x, "post_attention_layernorm")
        router = self._read(f"{self._prefix}.{names.router}.weight", experts.count, x.shape[1])
        odds = _softmax(normed @ router.astype(np.float32).T)
        chosen = np.argsort(-odds, axis=1, kind="stable")[:, : experts.chosen]
        shares = np.take_along_axis(odds, chosen, axis=1)
        if experts.normalizes:
            shares /= shares.sum(axis=1, keepdims=True)

        def product(rows: Array, expert: int, stored: ExpertMatrices) -> Array:
            if stored.whole:
                matrices = {stored.whole: self._read(stored.whole, *stored.shape)[expert]}
            else:
                shape = stored.part_rows, stored.shape[2]
                matrices = {key: self._read(key, *shape) for key in stored.parts[expert]}
            return self._workers.product(rows, self._visit(matrices, rows).T)

        y = np.zeros_like(x)
        for expert in range(experts.count):
            tokens, places = np.nonzero(chosen == expert)
            both = product(normed[tokens], expert, names.gate_up)
            hidden = self._gated(both) * shares[tokens, places, None]
            y[tokens] += product(hidden, expert, names.down)
        return y

    def _linear(self, x: Array, widths: dict[str, int], bias: bool) -> Array:
        names = {f"{self._prefix}.{name}": width for name, width in widths.items()}
        keys = {f"{name}.weight": width for name, width in names.items()}
        matrices = {key: self._read(key, width, x.shape[1]) for key, width in keys.items()}
        y = self._workers.product(x, self._visit(matrices, x).T)
        if bias:
            biases = [self._read(f"{name}.bias", width) for name, width in names.items()]
            y += np.concatenate(biases, dtype=np.float32)
        return y

    def _norm(self, x: Array, name: str) -> Array:
        c, width = self._config, x.shape[-1]
        scale = self._read(f"{self._prefix}.{name}.weight", width).astype(np.float32)
        squares = np.einsum("...k,...k->...", x, x)[..., None]
        normed: Array = x / np.sqrt(squares / width + c.epsilon)
        normed *= scale + c.norms_add_one
        return normed

    def _gated(self, both: Array) -> Array:
        """Either GELU is taken as the one with tanh, which is near enough for statistics."""
        gates, ups = np.split(both, 2, axis=1)
        hidden = np.empty(gates.shape, np.float32)

        def fill(rows: slice) -> None:
            gate = slope = gates[rows]
            if self._config.activation != "silu":
                slope = gate * (gate * gate * 0.044715 + 1) * (8 / np.pi) ** 0.5
            hidden[rows] = gate / (np.exp(-slope) + 1) * ups[rows]

        self._workers.each(fill, cuts(len(both), max(1, _ELEMENTS_AT_ONCE // gates.shape[1])))
        return hidden

    def _read(self, key: str, *shape: int) -> Array:
        self._tensors.check(key, shape)
        return self._tensors.read(key)


def _rotate(c: Config, layer: int, x: Array) -> Array:
    if (rope := c.ropes[layer]) is None:
        return x
    row, half = 2 * c.distinct_ropes.index(rope), len(rope.frequencies)
    table = c.rotations(np.arange(len(x)), len(x))
    first, second, rest = np.split(x, [half, 2 * half], axis=2)
    partners = np.concatenate([second, first, rest], axis=2)
    rotated: Array = x * table[:, row, None] + partners * table[:, row + 1, None]
    return rotated


def _attend(c: Config, layer: int, query: Array, key: Array, value: Array) -> Array:
    """Over one passage. All are [token, head, feature]."""
    count = len(query)
    query = (query * c.query_scale).reshape(count, c.kv_heads, -1, c.head_size)
    distance = np.subtract.outer(np.arange(count), np.arange(count))
    is_visible = (distance >= 0) & (distance < (c.windows[layer] or count))
    mask = np.where(is_visible, np.float32(0), np.float32(-np.inf))
    mixed = np.empty(query.shape, np.float32)
    for head in range(c.kv_heads):
        for rows in cuts(count, _QUERIES_AT_ONCE):
            scores = query[rows, head].swapaxes(0, 1) @ key[: rows.stop, head].T
            scores += mask[rows, : rows.stop]
            mixed[rows, head] = (_softmax(scores) @ value[: rows.stop, head]).swapaxes(0, 1)
    return mixed.reshape(count, c.heads, c.head_size)


def _softmax(scores: Array) -> Array:
    """In place."""
    scores -= scores.max(axis=-1, keepdims=True)
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=-1, keepdims=True)
    return scores
