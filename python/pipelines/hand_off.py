"""Hands a module that a user's pipeline has been through to IREE and the runtime."""

import tempfile
from pathlib import Path

from iree.compiler import ir

from kpad.kernels.generate import GenerateKernels
from kpad.lowering import lower_mlir
from kpad.passes.base import Compilation
from kpad.passes.materialize_encodings import MaterializeEncodings
from kpad.pipelines.compiler import generate_program
from kpad.pipelines.module import Module
from kpad.pipelines.pipeline import Pipeline
from kpad.runtime.artifact import Artifact, write_artifact
from kpad.runtime.model import Model
from kpad.targets import find_target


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

    def generate(operation: ir.Operation, compilation: Compilation) -> None:
        for step in passes[split:]:
            resolved._apply(step)

    with resolved.operation.context, resolved.operation.location:
        program = generate_program(
            resolved.operation, resolved.compilation, signature, target, generate=generate
        )
    with tempfile.TemporaryDirectory() as folder:  # the mapping outlives the file
        write_artifact(program, path := Path(folder) / "model.kpad")
        return Model(Artifact(path), threads, module.name)
