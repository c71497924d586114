"""Takes a checkpoint's graph through the compiler."""

from collections.abc import Sequence

from iree.compiler import ir
from onnx_ir import DataType

from kpad.base.progress import Progress, silent
from kpad.graph.ties import trust_shapes
from kpad.ir.lowered import Lowered
from kpad.llm.config import Config
from kpad.llm.graph import build_graph
from kpad.llm.rounding.rounded import round_to_int4
from kpad.llm.tensors import Tensors
from kpad.options import Options, Precision
from kpad.pipelines.driver import compile_lowered
from kpad.pipelines.onnx_input import fuse_and_lower
from kpad.runtime.program import Program


def compile_checkpoint(
    config: Config,
    tensors: Tensors,
    variants: Sequence[Options],
    passages: Sequence[Sequence[int]],
    progress: Progress,
) -> list[Program]:
    """A program for each variant. With `passages`, the layers are first rounded to 4 bits."""
    if passages and not tensors.is_quantized:
        tensors = round_to_int4(config, tensors, passages, progress)
    return [
        compile_lowered(lower_checkpoint(config, tensors, each.precision, progress), each, progress)
        for each in variants
    ]


def lower_checkpoint(
    config: Config, tensors: Tensors, precision: Precision = "f32", progress: Progress = silent
) -> Lowered:
    progress("building the graph")
    model = build_graph(config, tensors, DataType.FLOAT if precision == "f32" else DataType.FLOAT16)
    trust_shapes(model)  # every cache has the same capacity
    lowered = fuse_and_lower(model, progress)
    _return_in_place(lowered, config.layers)
    return lowered


def _return_in_place(lowered: Lowered, count: int) -> None:
    """Makes each of the last `count` arguments the storage of the matching result."""
    function = ir.SymbolTable(lowered.module.operation)[lowered.signature.entry]
    inputs, outputs = len(lowered.signature.inputs), len(lowered.signature.outputs)
    with function.context:
        results = (
            ir.IntegerAttr.get(ir.IndexType.get(), n) for n in range(outputs - count, outputs)
        )
        stored = [ir.DictAttr.get({"iree.abi.output": result}) for result in results]
        plain = [ir.DictAttr.get({})] * (inputs - count)
        function.attributes["arg_attrs"] = ir.ArrayAttr.get([*plain, *stored])
