"""IREE's stream phase, as kpad runs it on a module whose host code has branches.

These are IREE's passes in IREE's order, with two changes. `util.align` is replaced as soon as it
appears: align_by_division.mlir says why. And the elision of timepoints, which only saves a few
fences, may give up, as it does on a chain of seven loops.
"""

from collections.abc import Sequence
from pathlib import Path

from iree.compiler import ir

from kpad.errors import Error
from kpad.ir.context import new_context
from kpad.ir.ops import ops_of
from kpad.ir.tools import bytecode_of, run_iree_opt

OWN_BINDINGS = "--iree-scheduling-optimize-bindings=false"
# The default is 32, and each loop or branch in a chain takes some.
AFFINITY_ROUNDS = "--iree-stream-affinity-solver-max-iterations=1000000"

_PATTERNS = Path(__file__).with_name("align_by_division.mlir")
_CLEAN_UP = "iree-stream-cleanup-pipeline"
_ELIDE_TIMEPOINTS = ["iree-stream-elide-timepoints", _CLEAN_UP] * 2
_GAVE_UP = "failed to solve for timepoint coverage"


def run_stream_phase(flow: bytes, flags: Sequence[str]) -> bytes:
    """From the end of the flow phase, as MLIR bytecode. `flags` are those of `iree-compile`."""
    try:
        return _run(flow, flags, _ELIDE_TIMEPOINTS)
    except Error as failure:
        if _GAVE_UP not in str(failure):
            raise
    return _without_initial_timepoints(_run(flow, flags, []))


def _without_initial_timepoints(stream: bytes) -> bytes:
    """Elision would remove each weight's timepoint. IREE refuses it, as one that is set twice."""
    module = ir.Module.parse(stream, new_context())
    for op in ops_of(module.body):
        is_timepoint = "stream.timepoint" in str(op.attributes.get("type"))
        if op.name == "util.global" and is_timepoint and "initial_value" in op.attributes:
            del op.attributes["initial_value"]
    return bytecode_of(module.operation)


def _run(flow: bytes, flags: Sequence[str], elision: Sequence[str]) -> bytes:
    passes = [
        "iree-util-verify-initialization-order",
        "iree-stream-tensor-transformation-pipeline",
        "iree-stream-async-transformation-pipeline",
        "iree-stream-schedule-allocation",
        *_in_functions("iree-stream-pack-constants", "iree-stream-layout-slices", "canonicalize"),
        f'iree-preprocessing-apply-pdl-patterns{{patterns-file="{_PATTERNS}"}}',
        "iree-util-propagate-subranges",
        _CLEAN_UP,
        "iree-stream-automatic-reference-counting",
        "iree-stream-verify-lowering-to-cmd",
        *_in_functions("iree-stream-reuse-allocations", "convert-scf-to-cf"),
        _CLEAN_UP,
        *elision,
        *([] if OWN_BINDINGS in flags else ["iree-stream-fuse-dispatch-bindings"]),
        "iree-stream-annotate-dispatch-arguments",
        "iree-stream-annotate-dispatch-assumptions",
        "iree-stream-pack-dispatch-operands",
        _CLEAN_UP,
        "iree-stream-fold-uniform-operands",
        _CLEAN_UP,
        "symbol-dce",
    ]
    pipeline = f"--pass-pipeline=builtin.module({','.join(passes)})"
    return run_iree_opt(flow, [pipeline, AFFINITY_ROUNDS, "--emit-bytecode"])


def _in_functions(*passes: str) -> list[str]:
    return [f"{kind}({','.join(passes)})" for kind in ("util.func", "util.initializer")]
