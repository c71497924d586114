"""Lets the host's loops pause for the runtime. runtime/pauses.py is the other side."""

from iree.compiler import ir

from kpad.ir.ops import body_of, ops_of
from kpad.runtime.pauses import FLAG, MODULE, PAUSE

_LOOPS = ("scf.for", "scf.while")
# The import is optional, so that IREE's tools can run the module too. They never raise the flag.
_HOST_SIDE = f"""
util.global private @kpad.flag : !util.buffer
util.initializer {{
  %zero = arith.constant 0 : index
  %size = arith.constant 4 : index
  %lowered = arith.constant 0 : i32
  %flag = util.buffer.alloc uninitialized : !util.buffer{{%size}}
  util.buffer.store %lowered, %flag[%zero for %size] : i32 -> !util.buffer{{%size}}
  util.global.store %flag, @kpad.flag : !util.buffer
  util.return
}}
util.func public @{FLAG}() -> !util.buffer {{
  %flag = util.global.load @kpad.flag : !util.buffer
  util.return %flag : !util.buffer
}}
util.func private @{MODULE}.{PAUSE}() -> i32 attributes {{vm.fallback = @kpad.go_on}}
util.func public @kpad.go_on() -> i32 attributes {{iree.abi.stub}} {{
  %ok = arith.constant 0 : i32
  util.return %ok : i32
}}
util.func private @kpad.heed() attributes {{inlining_policy = #util.inline.never}} {{
  %zero = arith.constant 0 : index
  %size = arith.constant 4 : index
  %lowered = arith.constant 0 : i32
  %flag = util.global.load @kpad.flag : !util.buffer
  %value = util.buffer.load %flag[%zero for %size] : !util.buffer{{%size}} -> i32
  %is_raised = arith.cmpi ne, %value, %lowered : i32
  cf.cond_br %is_raised, ^pause, ^end
^pause:
  %status = util.call @{MODULE}.{PAUSE}() : () -> i32
  util.status.check_ok %status, "the call was interrupted"
  cf.br ^end
^end:
  util.return
}}
"""


def add_pauses(module: ir.Operation) -> None:
    """Each iteration starts by looking at a flag. A module without loops stays as it is."""
    functions = [op for op in ops_of(body_of(module)) if op.name in ("func.func", "util.func")]
    starts = [block for function in functions for block in _starts_of_iterations(function)]
    if not starts:
        return
    host_side = ir.Module.parse(_HOST_SIDE)
    for op in ops_of(host_side.body):
        op.clone(ip=ir.InsertionPoint(body_of(module)))
    for block in starts:
        with ir.InsertionPoint.at_block_begin(block):
            callee = {"callee": ir.FlatSymbolRefAttr.get("kpad.heed")}
            ir.Operation.create("util.call", attributes=callee)


def _starts_of_iterations(parent: ir.Operation) -> list[ir.Block]:
    """The bodies of loops, and the blocks that a branch goes back to."""
    starts = [body_of(parent)] if parent.name in _LOOPS else []
    for region in parent.regions:
        earlier = set()
        for block in region:
            earlier.add(block)
            for op in ops_of(block):
                starts += [successor for successor in op.successors if successor in earlier]
                if op.name.startswith("scf.") and op.name != "scf.forall":
                    starts += _starts_of_iterations(op)
    return starts
