"""Lowers a whole graph to `func.func @main`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir
from iree.compiler import ir
from iree.compiler.dialects import func

import kpad.lowering.ops  # noqa: F401
from kpad.errors import Error
from kpad.frontend.facts import Fact, Op, Unsupported, fact_of
from kpad.frontend.graphs import describe
from kpad.frontend.reader import inline_functions
from kpad.frontend.simplifier import is_used, simplify
from kpad.lowering import views
from kpad.lowering.builder import Builder
from kpad.lowering.known import known_tensor
from kpad.lowering.leftovers import Leftovers
from kpad.lowering.rules import RULES, Call
from kpad.lowering.scalars import INDEX, SUPPORTED
from kpad.lowering.signature import ENTRY, signature_of
from kpad.lowering.tensors import Tensor, filled, natural, tensor_type
from kpad.program import Signature
from kpad.weights import Weights

_FIRST_OWN_SYMBOL = 1 << 40  # past any that shape inference handed out


@dataclass(frozen=True)
class Lowered:
    module: ir.Module
    signature: Signature
    weights: Weights


def lower(model: onnx_ir.Model, context: ir.Context) -> Lowered:
    """Inlines and simplifies `model` in place on the way."""
    inline_functions(model)
    simplify(model, expand=_has_no_rule)
    graph = model.graph
    for value in graph.inputs:
        if value.dtype not in SUPPORTED:
            raise Error(f"input '{value.name}' has the type {value.dtype}, which is not supported")
    with context, ir.Location.name(ENTRY):
        module = ir.Module.create()
        inputs = [_type_of(fact_of(value)) for value in graph.inputs]
        function = func.FuncOp(ENTRY, (inputs, []), ip=ir.InsertionPoint(module.body))
        block = function.add_entry_block()
        with ir.InsertionPoint(block):
            lowering = _GraphLowering(model, block)
            results = lowering.run()
            func.ReturnOp(results)
        kind = ir.FunctionType.get(inputs, [result.type for result in results])
        function.attributes["function_type"] = ir.TypeAttr.get(kind)
        lowering.finish()
        builder = lowering.builder
        weights = builder.weights.only(_remove_dead_ops(block, builder.parameters))
        try:
            module.operation.verify()
        except ir.MLIRError as error:
            raise Error(f"the model's shapes or types are inconsistent: {error}") from error
    return Lowered(module, signature_of(graph, weights), weights)


def _has_no_rule(op: Op) -> bool:
    return bool(op.node.domain) or op.kind not in RULES


def _type_of(fact: Fact) -> ir.Type:
    assert fact.shape is not None and fact.dtype is not None
    return tensor_type(fact.shape, fact.dtype)


def _remove_dead_ops(block: ir.Block, parameters: dict[ir.Value, str]) -> list[str]:
    """Returns the keys of the weights that are still used."""
    keys = []
    for op in reversed(list(block.operations)):
        results = list(op.results)
        if results and not any(next(iter(result.uses), None) for result in results):
            op.erase()
        elif op.name == "flow.tensor.constant" and results[0] in parameters:
            keys.append(parameters[results[0]])
    return keys[::-1]


class _Blocked(Exception):
    """An input comes from a node that was refused."""


class _GraphLowering:
    def __init__(self, model: onnx_ir.Model, block: ir.Block) -> None:
        self.builder = Builder(block)
        self._graph = model.graph
        self._leftovers = Leftovers(model)
        self._tensors: dict[onnx_ir.Value, Tensor] = {}
        self._refused: dict[onnx_ir.Node, str] = {}
        self._counter = itertools.count(_FIRST_OWN_SYMBOL)
        for value, argument in zip(self._graph.inputs, block.arguments, strict=True):
            fact = fact_of(value)
            assert fact.shape is not None and fact.dtype is not None
            self.builder.sizes.bind_shape(fact.shape, argument, at_top=True)
            lowered = Tensor(fact.dtype, fact.shape, argument, natural(len(fact.shape)))
            self._tensors[value] = filled(0, fact.dtype, fact.shape) if 0 in fact.shape else lowered

    def run(self) -> list[ir.Value]:
        for node in self._graph:
            self.builder.sizes.subject = describe(node)
            with ir.Location.name(node.name or node.op_type):
                try:
                    self._lower_node(node)
                except Unsupported as cause:
                    self._refused[node] = str(cause)
                except _Blocked:
                    if node.domain or node.op_type not in RULES:
                        self._refuse_unless_leftover(node)
        if self._refused:
            self.finish()
        return [self._result(value) for value in self._graph.outputs]

    def _refuse_unless_leftover(self, node: onnx_ir.Node) -> None:
        try:
            self._leftovers.check_kind(node)
        except Unsupported as cause:
            self._refused[node] = str(cause)

    def _result(self, value: onnx_ir.Value) -> ir.Value:
        producer = value.producer()
        with ir.Location.name((producer.name if producer else value.name) or ENTRY):
            if fact_of(value).dtype not in SUPPORTED:
                raise Error(
                    f"output '{value.name}' has the type {value.dtype}, which is not supported"
                )
            return views.arrange(self.builder, self._tensor(value)).value

    def finish(self) -> None:
        """Fills in the leftover nodes, or raises one error for all that cannot be lowered."""
        self._refused |= self._leftovers.resolve()
        groups: dict[tuple[str, str], list[str]] = {}
        for node, cause in self._refused.items():
            kind = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
            groups.setdefault((kind, cause), []).append(f"'{node.name}'")
        lines = [
            f"{kind} at node{'s' * (len(names) > 1)} {', '.join(names)}: {cause}"
            for (kind, cause), names in groups.items()
        ]
        if lines:
            raise Error("\n  ".join(["the model has unsupported nodes:", *lines]))

    def _tensor(self, value: onnx_ir.Value) -> Tensor:
        if value not in self._tensors:
            fact = fact_of(value)
            if fact.tensor is None and fact.content is None:
                raise _Blocked
            self._tensors[value] = known_tensor(self.builder, fact)
        return self._tensors[value]

    def _lower_node(self, node: onnx_ir.Node) -> None:
        facts = [fact_of(value) for value in node.outputs if is_used(value)]
        if all(fact.tensor is not None or fact.content is not None for fact in facts):
            return  # made from the fact, where something needs it as a tensor
        op, sizes = Call(node, self._counter, self._tensor), self.builder.sizes
        if self._refused and any(self._is_missing(value) for value in node.inputs):
            raise _Blocked
        rule = None if node.domain else RULES.get(node.op_type)
        if rule is None:
            self._leftovers.check_kind(node)
        for fact in facts:
            if fact.dtype not in SUPPORTED and fact.dtype is not None:
                raise Unsupported(f"the type {fact.dtype} is not supported")
        self._bind_parts(op)
        for fact in facts:
            for axis, dim in enumerate(fact.shape or ()):
                sizes.require_at_most(0, dim, f"its input is too small on axis {axis}")
        results: Tensor | Sequence[Tensor]
        if all(fact.size == 0 for fact in facts) and node.op_type != "Reshape":
            every = map(fact_of, node.outputs)
            results = [filled(0, fact.dtype or INDEX, fact.shape or ()) for fact in every]
        elif rule is not None:
            results = rule(self.builder, op)
        else:
            results = self._leftovers.add(self.builder, op)
        listed = [results] if isinstance(results, Tensor) else results
        for value, result in zip(node.outputs, listed, strict=False):
            if is_used(value):
                self._define(value, result)

    def _is_missing(self, value: onnx_ir.Value | None) -> bool:
        return value is not None and value not in self._tensors and fact_of(value).tensor is None

    def _bind_parts(self, op: Call) -> None:
        """Reads the integers that the node turns into sizes."""
        b = self.builder
        for position, fact in enumerate(op.facts):
            for offset, (above, below) in enumerate(fact.parts if fact else ()):
                if b.sizes.is_unbound(above):
                    numbers = views.reshape(b, op[position], [len(op.fact(position).parts)])
                    # The bound keeps "to the end" from overflowing the arithmetic on sizes.
                    element = b.read(numbers, [b.sizes.scalar(offset)])
                    number = element.to(INDEX).clamp(-(2**48), 2**48)
                    b.sizes.bind(above, number.max(0).value)
                    b.sizes.bind(below, (-number).max(0).value)

    def _define(self, value: onnx_ir.Value, result: Tensor) -> None:
        shape, sizes = fact_of(value).shape, self.builder.sizes
        if shape is None:
            raise Unsupported("the rank of its result is not known at compile time")
        for name, dim in zip(shape, result.shape, strict=True):
            if sizes.is_unbound(name):
                sizes.bind(name, sizes.value(dim))
        self._tensors[value] = views.retype(self.builder, result, shape)
