"""Takes a model through every stage."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx
from iree.compiler import ir

from kpad.encodings.verify import verify_and_normalize
from kpad.errors import Error
from kpad.frontend import fix_shapes, read_model
from kpad.fusions import optimize
from kpad.ir.constants import weight_key
from kpad.ir.context import new_context
from kpad.ir.locations import from_mlir_error
from kpad.ir.ops import find_ops
from kpad.lowering import Lowered, lower, read_mlir
from kpad.passes.base import Compilation, Padding, pass_option
from kpad.passes.notes import record_fusions
from kpad.passes.stored_tables import table_keys
from kpad.pipelines.bytecode import compile_to_bytecode
from kpad.pipelines.named import encoding_passes, generation_passes
from kpad.program import Precision, Program, Signature
from kpad.targets import Target, find_target
from kpad.tuning.selection import UNTUNED, Tuning

Progress = Callable[[str], None]
Shapes = Mapping[str, Sequence[int]]


def _silent(message: str) -> None:
    pass


def compile_program(
    source: Path | onnx.ModelProto,
    *,
    target: str = "cpu",
    shapes: Shapes | None = None,
    padding: Padding = "auto",
    precision: Precision = "f32",
    progress: Progress = _silent,
    tuning: Tuning = UNTUNED,
) -> Program:
    described = find_target(target)
    with errors_naming(source):
        lowered = read_and_lower(source, shapes, progress)
        return compile_lowered(lowered, described, padding, progress, precision, tuning)


def read_and_lower(
    source: Path | onnx.ModelProto, shapes: Shapes | None = None, progress: Progress = _silent
) -> Lowered:
    progress(f"reading {_name_of(source)}")
    if isinstance(source, Path) and source.suffix.lower() == ".mlir":
        if shapes:
            raise Error("shapes can be fixed only for ONNX input; write them in the types")
        return read_mlir(source, new_context())
    model = read_model(source)
    if shapes:
        fix_shapes(model, shapes)
    progress("fusing the graph")
    fired = optimize(model)
    progress("lowering to MLIR")
    lowered = lower(model, new_context())
    record_fusions(lowered.module.operation, fired)
    return lowered


def compile_lowered(
    lowered: Lowered,
    target: Target,
    padding: Padding = "auto",
    progress: Progress = _silent,
    precision: Precision = "f32",
    tuning: Tuning = UNTUNED,
) -> Program:
    if precision != "f32" and target.vectors is None:
        raise Error(f"the precision {precision} is for CPUs, and the target is {target.name}")
    module, compilation = lowered.module.operation, Compilation(lowered.weights)
    progress("encoding operands")
    with module.context, module.location:
        verify_and_normalize(module)
        for step in encoding_passes(pass_option(target), padding, precision, tuning):
            step.run(module, compilation)
        return generate_program(module, compilation, lowered.signature, target, progress)


def recompile(program: Program) -> Program:
    """Generates an artifact's kernels again, for the IREE that is installed now."""
    with errors_naming(Path("the artifact's IR")), stored_module(program) as module:
        compilation, target = Compilation(program.weights), program.described()
        return generate_program(module, compilation, program.signature, target)


@contextmanager
def stored_module(program: Program) -> Iterator[ir.Operation]:
    """The IR from before kernel generation, in a context of its own."""
    with new_context(), ir.Location.unknown(), errors_naming(None):
        for path in linked_objects(program):
            if not path.is_file():
                raise Error(f"{path}: a custom operator's kernel came from there, and it is gone")
        yield ir.Module.parse(program.resolved_ir).operation


def linked_objects(program: Program) -> list[Path]:
    """Those of custom operators in C."""
    paths = re.findall(r'#hal\.executable\.object<\{path = "([^"]+)"', program.resolved_ir)
    return [Path(path) for path in dict.fromkeys(paths)]


def generate_kernels(module: ir.Operation, compilation: Compilation) -> None:
    for step in generation_passes():
        step.run(module, compilation)


def generate_program(
    module: ir.Operation,
    compilation: Compilation,
    signature: Signature,
    target: Target,
    progress: Progress = _silent,
    generate: Callable[[ir.Operation, Compilation], None] = generate_kernels,
) -> Program:
    """From resolved IR, which `generate` changes in place into IREE's input."""
    resolved_ir, tables = module.get_asm(enable_debug_info=True), table_keys(module)
    used = weights_used(module)
    progress("generating kernels")
    generate(module, compilation)
    used += [*weights_used(module), *(spec.default for spec in signature.inputs if spec.default)]
    progress("compiling with IREE")
    return Program(
        signature,
        target.name,
        target.driver,
        target.architecture,
        target.cpu_features,
        compile_to_bytecode(module, target, pauses=True),
        resolved_ir,
        compilation.weights.only([key for key in used if key in compilation.weights]),
        tuple(compilation.dispatches),
        tables,
        target.vector_bits,
        target,
    )


def weights_used(module: ir.Operation) -> list[str]:
    constants = find_ops(module, "flow.tensor.constant")
    return [key for op in constants if (key := weight_key(op.result))]


def _name_of(source: Path | onnx.ModelProto) -> str:
    return str(source) if isinstance(source, Path) else source.graph.name or "the model"


@contextmanager
def errors_naming(source: Path | onnx.ModelProto | None) -> Iterator[None]:
    try:
        try:
            yield
        except ir.MLIRError as failure:
            raise from_mlir_error(failure) from None
    except Error as failure:
        if not isinstance(source, Path) or str(failure).startswith(str(source)):
            raise
        raise Error(f"{source}: {failure}") from None
