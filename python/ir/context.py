"""The MLIR context that kpad works in."""

from iree.compiler import ir


def new_context() -> ir.Context:
    context = ir.Context()
    # The wheel has no public way to register a dialect; kpad verifies its own ops.
    context.allow_unregistered_dialects = True
    context.enable_multithreading(False)
    context.load_all_available_dialects()
    return context
