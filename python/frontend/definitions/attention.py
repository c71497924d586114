"""ONNX Runtime's attention ops. Inside, a tensor's axes are (batch, head, position, feature)."""

import math
from collections.abc import Sequence

import numpy as np
from onnx_ir import DataType, Value

from kpad.frontend.constants import SMALL
from kpad.frontend.definitions.builder import Definition, defines
from kpad.frontend.facts import Unsupported


def _head_size(g: Definition, width: int, heads: int) -> int:
    if heads < 1 or width % heads:
        raise g.op.error(f"{width} features do not divide into {heads} heads")
    return width // heads


def _split_heads(g: Definition, x: Value, heads: int, size: int) -> Value:
    return g.Transpose(g.Reshape(x, [0, 0, heads, size]), perm=[0, 2, 1, 3])


def _join_heads(g: Definition, x: Value) -> Value:
    return g.Reshape(g.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, -1])


def _positions(g: Definition, x: Value, axis: int = 2) -> Value:
    return g.Range(0, g.length(x, axis), 1)


def _per_sample(g: Definition, numbers: Value) -> Value:
    return g.Reshape(g.Cast(numbers, to=DataType.INT64), [-1, 1, 1, 1])


def _scores(g: Definition, query: Value, key: Value, size: int) -> Value:
    product = g.MatMul(query, g.Transpose(key, perm=[0, 1, 3, 2]))
    return g.Mul(product, g.attr("scale", 0.0) or size**-0.5)


def _visible(g: Definition, position: int, key: Value) -> Value:
    """From key lengths, from ends followed by starts, or from a mask of ones and zeros."""
    mask, shape = g[position], g.op.shape(position)
    if len(shape) in (2, 3):
        return g.Unsqueeze(g.Greater(mask, 0), [1, 2] if len(shape) == 2 else [1])
    batch, keys = g.op.shape()[0], _positions(g, key)
    if shape == (2 * batch,):
        ends, starts = g.node("Split", [mask], {"num_outputs": 2}, 2)
        is_started = g.GreaterOrEqual(keys, _per_sample(g, starts))
        return g.And(g.Less(keys, _per_sample(g, ends)), is_started)
    if len(shape) != 1:
        raise Unsupported(f"a mask of rank {len(shape)} is not supported")
    lengths = g.Reshape(mask, g.Shape(key, end=1))  # which checks that there is one per sample
    return g.Less(keys, _per_sample(g, lengths))


def _attend(
    g: Definition, heads: Sequence[Value], size: int, mask: int, bias: Value | None
) -> Value:
    query, key, value = heads
    scores = g.plus(_scores(g, query, key, size), bias)
    penalty = g.attr("mask_filter_value", -10000.0)
    if g.optional(mask) is not None:
        hidden = g.CastLike(g.Not(_visible(g, mask, key)), scores)
        scores = g.Add(scores, g.Mul(hidden, penalty))
    if g.attr("unidirectional", 0):
        past = g.Sub(g.length(key, 2), g.length(query, 2))
        last = g.Unsqueeze(g.Add(_positions(g, query), past), [1])
        hidden = g.CastLike(g.constant(-np.inf, np.float32), scores)
        scores = g.Where(g.LessOrEqual(_positions(g, key), last), scores, hidden)
    return _join_heads(g, g.MatMul(g.Softmax(scores, axis=-1), value))


def attention_of_projection(
    g: Definition, projected: Value, mask: int, past: int, bias: Value | None
) -> list[Value]:
    """The output and the present state, from Q, K and V side by side. `mask` and `past` are
    the positions of those inputs."""
    g.require_defaults(do_rotary=0, past_present_share_buffer=0, rotary_embedding_dim=0)
    count = g.required("num_heads")
    widths = list(g.attr("qkv_hidden_sizes") or [g.size(1, 1) // 3] * 3)
    sizes = [_head_size(g, width, count) for width in widths]
    parts = g.node("Split", [projected, widths], {"axis": 2}, 3)
    heads = [_split_heads(g, part, count, size) for part, size in zip(parts, sizes, strict=True)]
    if (earlier := g.optional(past)) is not None:
        for side in (0, 1):
            before = g.Gather(earlier, g.constant(side, np.int64))
            heads[1 + side] = g.Concat(before, heads[1 + side], axis=2)
    results = [_attend(g, heads, sizes[0], mask, bias)]
    if sizes[1] == sizes[2]:
        results.append(g.Concat(*(g.Unsqueeze(x, [0]) for x in heads[1:]), axis=0))
    return results


@defines("Attention")
def _attention(g: Definition) -> list[Value]:
    projected = g.plus(g.MatMul(g[0], g[1]), g.optional(2))
    return attention_of_projection(g, projected, mask=3, past=4, bias=g.optional(5))


def _attend_to_packed(g: Definition, count: int) -> Value:
    """Axis 3 of the queries holds all three, or that of the keys holds the values too."""
    packed = int(g.op.has(1))
    if len(g.op.shape(packed)) != 5 or g.size(packed, 3) != 3 - packed or g.op.has(3):
        raise Unsupported("without values it needs a packed input of rank 5, and no bias")
    size, stacked = g.size(packed, 4), g.Transpose(g[packed], perm=[3, 0, 2, 1, 4])
    heads = [_split_heads(g, g[0], count, size)] if packed else []
    heads += [g.Gather(stacked, g.constant(part, np.int64)) for part in range(3 - packed)]
    return _attend(g, heads, size, mask=4, bias=g.optional(5))


@defines("MultiHeadAttention")
def _multi_head_attention(g: Definition) -> list[Value]:
    count, bias = g.required("num_heads"), g.optional(3)
    if not g.op.has(2):
        return [_attend_to_packed(g, count)]
    heads, start = [], 0
    for position in range(3):
        x, width = g[position], g.size(position, -1)
        if len(g.op.shape(position)) == 3:  # keys and values may come already split
            x = x if bias is None else g.Add(x, g.Slice(bias, [start], [start + width]))
            x = _split_heads(g, x, count, _head_size(g, width, count))
        if position and (earlier := g.optional(5 + position)) is not None:
            x = g.Concat(earlier, x, axis=2)
        heads.append(x)
        start += width
    return [_attend(g, heads, g.size(0, -1) // count, mask=4, bias=g.optional(5)), *heads[1:]]


@defines("RelativePositionBias")
def _relative_position_bias(g: Definition) -> Value:
    """T5's: near distances have a bucket each, and the buckets of the others grow geometrically."""
    count, heads, farthest = g.size(0, 0), g.size(0, 1), g.required("max_distance")
    is_two_sided = g.attr("is_bidirectional", 0)
    side = count // 2 if is_two_sided else count
    if not 0 < (exact := side // 2) < farthest <= SMALL:
        raise g.op.error(f"{count} buckets do not fit a max_distance of {farthest}")
    offsets = np.arange(-farthest, farthest + 1)  # of the key from the query
    distances = abs(offsets) if is_two_sided else np.maximum(-offsets, 0)
    growth = np.log(np.maximum(distances, exact).astype("f") / exact) / math.log(farthest / exact)
    far = np.minimum(exact + (growth * (side - exact)).astype(int), side - 1)
    buckets = np.where(distances < exact, distances, far) + (offsets > 0) * (count - side)
    by_head = g.Reshape(g[0], [heads, count])  # the table is stored by columns
    by_offset = g.Gather(by_head, g.constant(buckets, np.int64), axis=1)
    queries, keys = (g.Range(0, g.Squeeze(g[i]), 1) for i in (1, 2))
    places = g.Clip(g.Add(g.Sub(keys, g.Unsqueeze(queries, [1])), farthest), 0, 2 * farthest)
    return g.Unsqueeze(g.Gather(by_offset, places, axis=1), [0])


def _rotate(
    g: Definition, x: Value, size: int, positions: Value, table: int, is_interleaved: bool
) -> Value:
    """`positions` is (batch or 1, position). The cosines are input `table`, and the sines next."""
    half = g.size(table, 1)
    cos, sin = (g.Unsqueeze(g.Gather(g[i], positions), [1]) for i in (table, table + 1))
    cuts = (
        [(0, 2 * half, 2), (1, 2 * half, 2)]
        if is_interleaved
        else [(0, half, 1), (half, 2 * half, 1)]
    )
    a, b = (g.Slice(x, [start], [end], [3], [step]) for start, end, step in cuts)
    parts = [g.Sub(g.Mul(a, cos), g.Mul(b, sin)), g.Add(g.Mul(b, cos), g.Mul(a, sin))]
    if is_interleaved:
        pairs = g.Concat(*(g.Unsqueeze(part, [4]) for part in parts), axis=4)
        parts = [g.Reshape(pairs, [0, 0, 0, 2 * half])]
    if 2 * half < size:
        parts.append(g.Slice(x, [2 * half], [size], [3]))
    return g.Concat(*parts, axis=3)


@defines("RotaryEmbedding")
def _rotary_embedding(g: Definition) -> Value:
    g.require_defaults(scale=1.0, is_packed_batching=0)
    x, size, is_split = g[0], g.size(0, -1), len(g.op.shape()) == 4
    rotated, count = 2 * g.size(2, 1), g.attr("num_heads", 0)
    if g.attr("rotary_embedding_dim", 0) not in (0, rotated):
        raise Unsupported("its tables must be half as wide as rotary_embedding_dim")
    if not is_split:
        count = count or size // rotated
        size = _head_size(g, size, count)
        x = _split_heads(g, x, count, size)
    positions = g[1]
    if len(g.op.shape(1)) < 2:  # the first position
        positions = g.Add(g.Unsqueeze(_positions(g, x), [0]), positions)
    x = _rotate(g, x, size, positions, 2, g.attr("interleaved", 0))
    return x if is_split else _join_heads(g, x)


@defines("GroupQueryAttention")
def _group_query_attention(g: Definition) -> list[Value]:
    g.require_defaults(causal=1, qk_output=0, sliding_window_cache=0)
    g.require_defaults(k_quant_type="NONE", v_quant_type="NONE")
    for name in ("kv_cache_bit_width", "q_norm_epsilon", "k_norm_epsilon", "qk_norm_epsilon"):
        g.attr(name)  # these belong to inputs and settings that are refused
    if g.attr("smooth_softmax") == 1:
        raise Unsupported("smooth_softmax is not supported")
    count, shared = g.required("num_heads"), g.required("kv_num_heads")
    counts, repeats = (count, shared, shared), _head_size(g, count, shared)
    is_packed = g.optional(1) is None
    size = _head_size(g, g.size(0, 2), sum(counts) if is_packed else count)
    if is_packed:
        parts = g.node("Split", [g[0], [n * size for n in counts]], {"axis": 2}, 3)
    else:
        parts = [g[0], g[1], g[2]]
    query, key, value = (_split_heads(g, x, n, size) for x, n in zip(parts, counts, strict=True))

    # Each sample's last position is given; a first prompt may be padded past it.
    last, total = _per_sample(g, g[5]), g.Reshape(g.Cast(g[6], to=DataType.INT64), [1])
    start = g.Max(g.Sub(g.Add(last, 1), g.length(query, 2)), 0)
    places = g.Add(start, g.Unsqueeze(_positions(g, query), [1]))
    given, is_interleaved = g.optional(9), g.attr("rotary_interleaved", 0)
    if g.attr("do_rotary", 0):
        positions = g.Squeeze(places, [1, 3]) if given is None else given
        query, key = (_rotate(g, x, size, positions, 7, is_interleaved) for x in (query, key))
    key, value = (
        _with_past(g, x, g.optional(past), start, total) for x, past in ((key, 3), (value, 4))
    )

    def for_each_head(x: Value) -> Value:
        copies = g.Expand(g.Unsqueeze(x, [2]), [1, 1, repeats, 1, 1])
        shape = g.Concat(g.Shape(x, end=1), [count], g.Shape(x, start=2), axis=0)
        return g.Reshape(copies, shape)

    scores, keys = _scores(g, query, for_each_head(key), size), _positions(g, key)
    if cap := g.attr("softcap", 0.0):
        scores = g.Mul(g.Tanh(g.Div(scores, cap)), cap)
    visible = g.LessOrEqual(keys, g.Min(places, last))
    if (window := g.attr("local_window_size", -1)) >= 0:
        visible = g.And(visible, g.Greater(keys, g.Sub(g.Min(places, last), window)))
    hidden = g.CastLike(g.constant(-np.inf, np.float32), scores)
    weights = g.Softmax(g.Where(visible, scores, hidden), axis=-1)
    return [_join_heads(g, g.MatMul(weights, for_each_head(value))), key, value]


def _with_past(g: Definition, new: Value, past: Value | None, start: Value, total: Value) -> Value:
    """The past up to each sample's `start`, the new entries, then zeros up to the total length."""
    if past is None:
        return new
    growth = g.Max(g.Sub(total, g.length(past, 2)), 0)
    grown = g.Pad(past, g.Concat([0], growth, axis=0), None, [2])
    row, count = g.Sub(g.Unsqueeze(_positions(g, grown), [1]), start), g.length(new, 2)
    rows = g.Expand(g.Max(g.Min(row, g.Sub(count, 1)), 0), g.Shape(grown))
    written = g.Mul(g.GatherElements(new, rows, axis=2), g.CastLike(g.Less(row, count), new))
    return g.Where(g.Less(row, 0), grown, written)
