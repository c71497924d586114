"""Lowers the long tail of ops with the ONNX lowering that ships in IREE, all in one run."""

from dataclasses import dataclass

import onnx
import onnx_ir
from iree.compiler import ir
from iree.compiler.dialects import tensor

from kpad.errors import Error
from kpad.frontend.facts import MAX_CONTENT, Fact, Unsupported, fact_of
from kpad.ir.tools import run_iree_compile
from kpad.lowering.builder import Builder
from kpad.lowering.rules import Call
from kpad.lowering.scalars import F64
from kpad.lowering.tensors import Tensor, natural, tensor_type
from kpad.lowering.views import arrange

# The ops whose lowering in IREE agrees with ONNX's reference. Others there give wrong numbers.
TRUSTED: frozenset[str] = frozenset()


@dataclass(frozen=True)
class _Pending:
    node: onnx_ir.Node
    placeholder: ir.Operation
    model: onnx.ModelProto  # of this node alone


class Leftovers:
    def __init__(self, model: onnx_ir.Model) -> None:
        self._opset = model.opset_imports[""]
        self._pending: list[_Pending] = []

    def check_kind(self, node: onnx_ir.Node) -> None:
        if node.domain or not onnx.defs.has(node.op_type):
            raise Unsupported("this is not a standard ONNX op")
        if node.op_type not in TRUSTED:
            raise Unsupported("kpad has no lowering for this op")

    def add(self, b: Builder, op: Call) -> list[Tensor]:
        """Stands in for the node's results until `resolve`."""
        results = [fact_of(value) for value in op.node.outputs if value.name]
        if any(fact.shape is None or fact.dtype is None for fact in results):
            raise Unsupported("the rank of its result is not known at compile time")
        if any(fact and (fact.size == 0 or fact.dtype == F64) for fact in (*op.facts, *results)):
            raise Unsupported("float64 and empty tensors are not supported for this op")
        passed = [i for i, fact in enumerate(op.facts) if fact and not _is_inlined(fact)]
        placeholder = ir.Operation.create(
            "kpad.leftover",
            [tensor_type(fact.shape or (), fact.dtype or F64) for fact in results],
            [arrange(b, op[position]).value for position in passed],
        )
        self._pending.append(_Pending(op.node, placeholder, self._isolate(op)))
        tensors, values = [], iter(placeholder.results)
        for output in op.node.outputs:
            fact = fact_of(output)
            shape, value = fact.shape or (), next(values) if output.name else None
            if value is not None:
                b.sizes.bind_shape(shape, value)
            tensors.append(Tensor(fact.dtype or F64, shape, value, natural(len(shape))))
        return tensors

    def _isolate(self, op: Call) -> onnx.ModelProto:
        """With names of our own: the model's could mean anything to the importer."""
        node = onnx_ir.serde.serialize_node(op.node)
        node.name = ""
        graph = onnx.GraphProto(name=f"node{len(self._pending)}")
        for position, fact in enumerate(op.facts):
            name = node.input[position] = f"x{position}" if fact else ""
            if fact and _is_inlined(fact):
                data = op.array(position)
                constant = onnx.helper.make_tensor(name, fact.dtype or 0, data.shape, data.ravel())
                graph.initializer.append(constant)
            elif fact:
                graph.input.append(_value_info(name, fact))
        for position, value in enumerate(op.node.outputs[: len(node.output)]):
            if value.name:
                node.output[position] = f"y{position}"
                graph.output.append(_value_info(f"y{position}", fact_of(value)))
        graph.node.append(node)
        return onnx.helper.make_model(
            graph, opset_imports=[onnx.helper.make_opsetid("", self._opset)]
        )

    def resolve(self) -> dict[onnx_ir.Node, str]:
        """Replaces the stand-ins. Returns the nodes that IREE refuses, with the reason."""
        pending, self._pending = self._pending, []
        return _resolve(pending) if pending else {}


def _is_inlined(fact: Fact) -> bool:
    return fact.tensor is not None and fact.tensor.size <= MAX_CONTENT


def _value_info(name: str, fact: Fact) -> onnx.ValueInfoProto:
    shape = [dim if isinstance(dim, int) else "dynamic" for dim in fact.shape or ()]
    return onnx.helper.make_tensor_value_info(name, fact.dtype or 0, shape)


def _resolve(pending: list[_Pending]) -> dict[onnx_ir.Node, str]:
    try:
        module = _compile([item.model for item in pending])
    except Error:
        if len(pending) == 1:
            return {pending[0].node: "neither kpad nor IREE can lower this form of the op"}
        half = len(pending) // 2
        return _resolve(pending[:half]) | _resolve(pending[half:])
    functions = {op.attributes["sym_name"].value: op for op in module.body.operations}
    for item in pending:
        _splice(functions[f"{item.model.graph.name}$async"], item.placeholder)
    return {}


def _compile(models: list[onnx.ModelProto]) -> ir.Module:
    from iree.compiler.extras import onnx_importer  # slow to import, and seldom needed

    module = ir.Module.create()
    try:
        for model in models:
            graph = onnx_importer.ModelInfo(model).main_graph
            onnx_importer.NodeImporter.define_function(graph, module.operation).import_all()
    except (onnx_importer.OnnxImportError, ir.MLIRError) as error:
        raise Error(str(error)) from error
    flags = ["--iree-input-type=onnx", "--compile-to=input"]
    return ir.Module.parse(run_iree_compile(str(module), flags))


def _splice(function: ir.OpView, placeholder: ir.Operation) -> None:
    """Moves what lies between the function's imports and its barrier to the stand-in."""
    block = function.regions[0].blocks[0]
    operands = dict(zip(block.arguments, placeholder.operands, strict=False))
    with placeholder.location, ir.InsertionPoint(placeholder):
        for view in list(block.operations):
            op = view.operation
            if op.name == "hal.tensor.barrier":
                for result, value in zip(placeholder.results, op.operands, strict=False):
                    result.replace_all_uses_with(_as_type(value, result.type))
                break
            if op.name == "hal.tensor.import":
                op.result.replace_all_uses_with(_as_type(operands[op.operands[0]], op.result.type))
            elif op.name != "hal.buffer_view.dim":  # only the imports use these
                op.move_before(placeholder)
                op.location = placeholder.location
    function.erase()
    placeholder.erase()


def _as_type(value: ir.Value, kind: ir.Type) -> ir.Value:
    return value if value.type == kind else tensor.CastOp(kind, value).result
