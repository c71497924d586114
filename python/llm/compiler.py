"""Takes a checkpoint's graph through the compiler."""

from iree.compiler import ir
from onnx_ir import DataType

from kpad.api import Progress, silent
from kpad.frontend.ties import trust_shapes
from kpad.fusions import optimize
from kpad.ir.context import new_context
from kpad.ir.ops import find_ops
from kpad.llm.config import Config
from kpad.llm.graph import build_graph
from kpad.llm.tensors import Tensors
from kpad.lowering import Lowered, lower
from kpad.pipelines.compiler import compile_lowered
from kpad.program import Precision, Program
from kpad.targets import find_target


def compile_checkpoint(
    config: Config, tensors: Tensors, precision: Precision, progress: Progress, target: str = "cpu"
) -> Program:
    lowered = lower_checkpoint(config, tensors, precision, progress)
    return compile_lowered(lowered, find_target(target), progress=progress, precision=precision)


def lower_checkpoint(
    config: Config, tensors: Tensors, precision: Precision = "f32", progress: Progress = silent
) -> Lowered:
    progress("building the graph")
    model = build_graph(config, tensors, DataType.FLOAT if precision == "f32" else DataType.FLOAT16)
    trust_shapes(model)  # every cache has the same capacity
    optimize(model)
    progress("lowering to MLIR")
    lowered = lower(model, new_context())
    _return_in_place(lowered, config.layers)
    return lowered


def _return_in_place(lowered: Lowered, count: int) -> None:
    """Makes each of the last `count` arguments the storage of the matching result."""
    [function] = find_ops(lowered.module.operation, "func.func")
    inputs, outputs = len(lowered.signature.inputs), len(lowered.signature.outputs)
    with function.context:
        results = (
            ir.IntegerAttr.get(ir.IndexType.get(), n) for n in range(outputs - count, outputs)
        )
        stored = [ir.DictAttr.get({"iree.abi.output": result}) for result in results]
        plain = [ir.DictAttr.get({})] * (inputs - count)
        function.attributes["arg_attrs"] = ir.ArrayAttr.get([*plain, *stored])
