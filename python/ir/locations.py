"""Source locations, as users should read them."""

from iree.compiler import ir

from kpad.errors import Error


def describe(location: ir.Location) -> str:
    """`file:line:col` for MLIR input, the node's name for ONNX."""
    location = ir.Location.from_attr(location.attr, location.context)  # gives the subclass
    if isinstance(location, ir.FileLineColLoc):
        return f"{location.filename}:{location.start_line}:{location.start_col}"
    if isinstance(location, ir.NameLoc):
        return str(location.name_str)
    if isinstance(location, ir.FusedLoc) and location.locations:
        return describe(location.locations[0])
    if isinstance(location, ir.CallSiteLoc):
        return describe(location.callee)
    return "<unknown>"


def error_at(op: ir.Operation, message: str) -> Error:
    return Error(f"{describe(op.location)}: error: {message}")


def from_mlir_error(error: ir.MLIRError) -> Error:
    lines = [f"{describe(d.location)}: error: {d.message}" for d in error.error_diagnostics]
    return Error("\n".join(lines) or str(error))
