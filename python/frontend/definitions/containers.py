"""Sequences and optionals whose contents are known at compile time.

Each becomes a SequenceConstruct or an Optional of its tensors, which its users then look through.
"""

from onnx_ir import DataType, Value

from kpad.frontend.definitions.builder import Definition, defines
from kpad.frontend.facts import Unsupported


def _items(
    g: Definition, kinds: tuple[str, ...] = ("SequenceConstruct", "SequenceEmpty")
) -> list[Value]:
    maker = g[0].producer()
    if maker is None or maker.domain or maker.op_type not in kinds:
        raise Unsupported("the tensors in its input are not known at compile time")
    return [value for value in maker.inputs if value is not None]


def _position(
    g: Definition, position: int, count: int, default: int, *, past_end: bool = False
) -> int:
    index = g.op.ints(position)[0] if g.optional(position) is not None else default
    if not -count <= index < count + past_end:
        raise g.op.error(f"position {index} is out of range for a sequence of {count}")
    return index + count if index < 0 else index


def _sequence(g: Definition, items: list[Value]) -> Value:
    return g.SequenceConstruct(*items) if items else g.SequenceEmpty()


@defines("SequenceAt", domain="")
def _at(g: Definition) -> Value:
    items = _items(g)
    return items[_position(g, 1, len(items), 0)]


@defines("SequenceLength", domain="")
def _length(g: Definition) -> Value:
    return g.Constant(value_int=len(_items(g)))


@defines("SequenceInsert", domain="")
def _insert(g: Definition) -> Value:
    items = _items(g)
    items.insert(_position(g, 2, len(items), len(items), past_end=True), g[1])
    return _sequence(g, items)


@defines("SequenceErase", domain="")
def _erase(g: Definition) -> Value:
    items = _items(g)
    del items[_position(g, 1, len(items), -1)]
    return _sequence(g, items)


@defines("ConcatFromSequence", domain="")
def _concat(g: Definition) -> Value:
    items, axis = _items(g), g.required("axis")
    if g.attr("new_axis", 0):
        items = [g.Unsqueeze(item, [axis]) for item in items]
    return g.Concat(*items, axis=axis)


@defines("SplitToSequence", domain="")
def _split(g: Definition) -> Value:
    axis, keeps_axis, given = g.attr("axis", 0), g.attr("keepdims", 1), g.optional(1)
    if given is not None and g.op.shape(1):
        return _sequence(
            g,
            [
                *g.node(
                    "Split", [g[0], g.Cast(given, to=DataType.INT64)], {"axis": axis}, g.size(1, 0)
                )
            ],
        )
    size, chunk = g.size(0, axis), 1 if given is None else g.op.ints(1)[0]
    if chunk < 1:
        raise g.op.error(f"it cannot split into pieces of {chunk}")
    sizes = [min(chunk, size - start) for start in range(0, size, chunk)]
    pieces = [*g.node("Split", [g[0], sizes], {"axis": axis}, len(sizes))] if sizes else []
    if given is None and not keeps_axis:
        pieces = [g.Squeeze(piece, [axis]) for piece in pieces]
    return _sequence(g, pieces)


def _optional_items(g: Definition) -> list[Value]:
    if g.optional(0) is None:
        return []
    return [g[0]] if g.op.fact(0).dtype is not None else _items(g, ("Optional",))


@defines("OptionalHasElement", domain="")
def _has_element(g: Definition) -> Value:
    return g.constant(bool(_optional_items(g)), bool)


@defines("OptionalGetElement", domain="")
def _get_element(g: Definition) -> Value:
    if not (items := _optional_items(g)):
        raise Unsupported("its input is empty")
    return items[0]
