"""Hands a module that a user's pipeline has been through to IREE and the runtime."""

import tempfile
from io import BytesIO
from pathlib import Path

from iree.compiler import ir

from kpad.ir.constants import weight_key
from kpad.ir.ops import find_ops
from kpad.ir.tools import run_iree_compile
from kpad.kernels.generate import GenerateKernels
from kpad.lowering import lower_mlir
from kpad.passes.materialize_encodings import MaterializeEncodings
from kpad.passes.stored_tables import table_keys
from kpad.pipelines.bytecode import compile_to_bytecode
from kpad.pipelines.module import Module
from kpad.pipelines.pipeline import Pipeline
from kpad.program import Program
from kpad.runtime.artifact import Artifact, write_artifact
from kpad.runtime.model import Model
from kpad.targets import Target, find_target
from kpad.weights import Weights


def compile_module(module: Module, pipeline: Pipeline, threads: int | None) -> Model:
    module, passes = module.copy(), list(pipeline)
    signature = module.signature or lower_mlir(module.operation, module.name).signature
    names = [step.target for step in passes if hasattr(step, "target")]
    target = find_target(names[0] if names else "cpu")
    late = [
        n for n, p in enumerate(passes) if isinstance(p, GenerateKernels | MaterializeEncodings)
    ]
    split = late[0] if late else len(passes)
    resolved = module.run(*passes[:split])
    final = resolved.run(*passes[split:])
    keys = [*weights_used(resolved.operation), *weights_used(final.operation)]
    keys += [spec.default for spec in signature.inputs if spec.default]
    with final.operation.context, final.operation.location:
        bytecode = compile_to_bytecode(final.operation, target)
    program = Program(
        signature,
        target.name,
        target.driver,
        target.architecture,
        target.cpu_features,
        bytecode,
        resolved.operation.get_asm(enable_debug_info=True),
        _known(final.compilation.weights, keys),
        tuple(final.compilation.dispatches),
        table_keys(resolved.operation),
        target.vector_bits,
    )
    with tempfile.TemporaryDirectory() as folder:  # the mapping outlives the file
        write_artifact(program, path := Path(folder) / "model.kpad")
        return Model(Artifact(path), threads, module.name)


def compile_with_iree(module: ir.Operation, target: Target, *flags: str) -> bytes:
    module.write_bytecode(bytecode := BytesIO())
    all_flags = [*target.flags, "--iree-opt-const-eval=false", *flags]
    return run_iree_compile(bytecode.getvalue(), all_flags)


def weights_used(module: ir.Operation) -> list[str]:
    constants = find_ops(module, "flow.tensor.constant")
    return [key for op in constants if (key := weight_key(op.result))]


def _known(weights: Weights, keys: list[str]) -> Weights:
    return weights.only([key for key in keys if key in weights])
