from collections.abc import Hashable
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith, flow

from kpad.ir.arithmetic import index_constant
from kpad.ir.kernel_tag import tag_of
from kpad.ir.locations import error_at
from kpad.ir.ops import REGION, body_of, erase_dead_ops, find_ops, replace_op
from kpad.ir.shapes import Shapes
from kpad.kernels.executable import create_executable
from kpad.kernels.interface import Interface
from kpad.kernels.report import describe_region, flops_of
from kpad.passes.base import Compilation, Pass
from kpad.symbolic import ceildiv, product, total

_THREADS = "kpad.threads"
_FLOPS_PER_ELEMENT = 16  # what moving an element costs, in the same time
_FLOPS_PER_WORKGROUP = 1 << 18  # less is done sooner than a second thread can start on it


@dataclass(frozen=True)
class GenerateKernels(Pass):
    """Replaces each tagged dispatch region by a call to a kernel. Equal regions share one."""

    name = "kpad-generate-kernels"

    def run(self, module: ir.Operation, compilation: Compilation) -> None:
        kernels: dict[Hashable, str] = {}
        for region in find_ops(module, REGION):
            tag, shapes, name = tag_of(region), Shapes(), ""
            try:
                if tag is not None:
                    interface = Interface.of(region, shapes)
                    with ir.InsertionPoint.at_block_begin(body_of(module)), region.location:
                        if not kernels:
                            _define_thread_count()
                        if interface.fingerprint not in kernels:
                            kernels[interface.fingerprint] = name = f"{tag.name}_{len(kernels)}"
                            create_executable(name, region, tag, interface, shapes)
                    name = kernels[interface.fingerprint]
                compilation.dispatches.append(describe_region(region, name, shapes))
            except ValueError as problem:
                raise error_at(region, str(problem)) from problem
            if tag is not None:
                _dispatch(name, region, interface, shapes)
        erase_dead_ops(module)


def _define_thread_count() -> None:
    """The device is asked when the module loads, so that one artifact serves any count."""
    index, i32 = ir.IndexType.get(), ir.IntegerType.get_signless(32)
    text, create = ir.StringAttr.get, ir.Operation.create
    declaration = {
        "sym_name": text(_THREADS),
        "sym_visibility": text("private"),
        "type": ir.TypeAttr.get(index),
    }
    create("util.global", attributes=declaration)
    signature = {"function_type": ir.TypeAttr.get(ir.FunctionType.get([], []))}
    initializer = create("util.initializer", attributes=signature, regions=1)
    with ir.InsertionPoint(initializer.regions[0].blocks.append()):
        device = create("hal.devices.get", [ir.Type.parse("!hal.device")], [index_constant(0)])
        question = {
            "category": text("hal.dispatch"),
            "key": text("concurrency"),
            "default_value": ir.IntegerAttr.get(i32, 1),
        }
        answers = [ir.IntegerType.get_signless(1), i32]
        threads = create("hal.device.query", answers, [device.result], question).results[1]
        where = {"global": ir.FlatSymbolRefAttr.get(_THREADS)}
        create("util.global.store", [], [arith.index_cast(index, threads)], where)
        create("util.return")


def _dispatch(name: str, region: ir.Operation, interface: Interface, shapes: Shapes) -> None:
    elements = total(product(shapes.of(value)) for value in [*interface.tensors, region.result])
    work = flops_of(region, shapes) + elements * _FLOPS_PER_ELEMENT
    insertion = interface.insertion
    tensors = [*interface.tensors, insertion.target] if insertion else interface.tensors
    replaced = insertion.op if insertion else region
    with ir.InsertionPoint(replaced), region.location:
        operands = [*map(shapes.emit_symbol, interface.symbols), *interface.scalars, *tensors]
        where = {"global": ir.FlatSymbolRefAttr.get(_THREADS), "is_immutable": ir.UnitAttr.get()}
        threads = ir.Operation.create("util.global.load", [ir.IndexType.get()], [], where).result
        call = flow.DispatchOp(
            [replaced.result.type],
            [arith.minui(_workgroups(threads), shapes.emit(ceildiv(work, _FLOPS_PER_WORKGROUP)))],
            ir.ArrayAttr.get([ir.SymbolRefAttr.get([name, name])]),
            operands,
            [size for value in tensors for size in shapes.emit_dynamic(value)],
            shapes.emit_dynamic(insertion.target) if insertion else list(region.opview.result_dims),
            tied_operands=_indices(len(operands) - 1) if insertion else None,
        )
    replace_op(replaced, *call.results)


def _indices(number: int) -> ir.ArrayAttr:
    return ir.ArrayAttr.get([ir.IntegerAttr.get(ir.IndexType.get(), number)])


def _workgroups(threads: ir.Value) -> ir.Value:
    import os
    more = arith.muli(arith.subi(threads, index_constant(1)), index_constant(int(os.environ.get("WG", 2)) - 1))
    return arith.addi(more, index_constant(1))
