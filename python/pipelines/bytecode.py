"""Runs IREE's compiler on a module that has kpad's kernels in it."""

from iree.compiler import ir

from kpad.ir.ops import body_of, find_ops, ops_of
from kpad.ir.tools import bytecode_of, run_iree_compile
from kpad.pipelines.branches import has_branches, with_plain_branches
from kpad.pipelines.pauses import add_pauses
from kpad.pipelines.stream_phase import AFFINITY_ROUNDS, run_stream_phase
from kpad.targets import Target

# Evaluating constants would start a second compiler, for what kpad has folded already.
_FLAGS = ("--iree-opt-const-eval=false", AFFINITY_ROUNDS)
_AS_MLIR = "--emit-mlir-bytecode"
_OWNER = "kpad.owner"


def compile_with_iree(module: ir.Operation, target: Target, *flags: str) -> bytes:
    is_resumed = any(flag.startswith("--compile-from=") for flag in flags)
    if is_resumed or not has_branches(module):
        return _compile(bytecode_of(module), target, *flags)
    return _compile(compile_to_stream(module, target), target, "--compile-from=stream", *flags)


def compile_to_stream(module: ir.Operation, target: Target, *flags: str) -> bytes:
    """The MLIR bytecode at the end of IREE's stream phase, which plans memory."""
    if not has_branches(module):
        return _compile(bytecode_of(module), target, "--compile-to=stream", _AS_MLIR, *flags)
    source = bytecode_of(with_plain_branches(module))
    flow = _compile(source, target, "--compile-to=flow", _AS_MLIR, *flags)
    return run_stream_phase(flow, [*target.flags, *flags])


def _compile(source: bytes, target: Target, *flags: str) -> bytes:
    return run_iree_compile(source, [*target.flags, *_FLAGS, *flags])


def compile_to_bytecode(
    module: ir.Operation, target: Target, *last_flags: str, pauses: bool = False
) -> bytes:
    """IREE's bytecode, unless `last_flags` ask for another end. `module` loses its kernels' bodies.

    IREE's hundreds of host passes would each walk those bodies, which takes most of their time.
    So the bodies are left out until only code generation remains.

    With `pauses`, the runtime can interrupt its loops.
    """
    held, branches = _take_bodies(module), has_branches(module)
    if not held and not branches:
        return compile_with_iree(module, target, *last_flags)
    if branches:  # its stream phase ends a process anyway
        phase, bytecode = "stream", compile_to_stream(module, target)
    else:
        phase = "executable-configurations"
        bytecode = compile_with_iree(module, target, f"--compile-to={phase}", _AS_MLIR)
    planned = ir.Module.parse(bytecode)
    if pauses and branches:
        add_pauses(planned.operation)
    for inner in find_ops(planned.operation, "builtin.module")[1:]:
        stand_ins = [op for op in ops_of(body_of(inner)) if _OWNER in op.attributes]
        for function in (
            ops_of(held[stand_ins[0].attributes[_OWNER].value].body) if stand_ins else []
        ):
            function.move_before(stand_ins[0])
        for stand_in in stand_ins:
            stand_in.erase()
    return compile_with_iree(planned.operation, target, f"--compile-from={phase}", *last_flags)


def _take_bodies(module: ir.Operation) -> dict[str, ir.Module]:
    """Leaves declarations, marked so that IREE does not take two kernels for the same."""
    held: dict[str, ir.Module] = {}
    for executable in ops_of(body_of(module)):
        functions = (
            find_ops(executable, "llvm.func", "func.func")
            if executable.name == "stream.executable"
            else []
        )
        if not any(function.name == "llvm.func" for function in functions):
            continue
        owner = executable.attributes["sym_name"]
        shelf = ir.Module.create()
        for function in (op for op in functions if "sym_visibility" in op.attributes):
            if function.name == "llvm.func":
                kept = {
                    name: function.attributes[name]
                    for name in ("sym_name", "sym_visibility", "function_type")
                }
                ir.Operation.create(
                    function.name,
                    attributes={**kept, _OWNER: owner},
                    regions=1,
                    ip=ir.InsertionPoint(function),
                )
            shelf.body.append(function)
        held[owner.value] = shelf
    return held
