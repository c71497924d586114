"""Turns the host's loops and conditionals into plain branches before IREE sees them.

Around `scf` ops, IREE groups work from both sides of a loop into one submission, which then fails
to compile or waits for itself, and it frees results that share memory with a live value. It does
neither across blocks.
"""

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from kpad.ir.ops import body_of, find_ops, ops_of

_CONTROL_FLOW = ("scf.for", "scf.if", "scf.while")


def with_plain_branches(module: ir.Operation) -> ir.Operation:
    """`module` if that changes nothing, and else a copy."""
    if not _convertible_functions(module):
        return module
    copy: ir.Operation = module.clone(ip=False).operation
    for function in _convertible_functions(copy):
        PassManager.parse("func.func(convert-scf-to-cf)", module.context).run(function)
    return copy


def _convertible_functions(module: ir.Operation) -> list[ir.Operation]:
    """The pass also converts a loop inside a tensor op, whose body must stay one block."""
    found = []
    for function in ops_of(body_of(module)):
        ops = find_ops(function, *_CONTROL_FLOW) if function.name == "func.func" else []
        if ops and all(op.parent.name in (function.name, *_CONTROL_FLOW) for op in ops):
            found.append(function)
    return found
