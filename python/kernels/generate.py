from collections.abc import Hashable
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith, flow

from kpad.ir.contraction import as_contraction
from kpad.ir.kernel_tag import tag_of
from kpad.ir.locations import error_at
from kpad.ir.ops import REGION, body_of, erase_dead_ops, find_ops, replace_op
from kpad.ir.shapes import Shapes
from kpad.kernels import team
from kpad.kernels.executable import create_executable
from kpad.kernels.interface import Interface
from kpad.kernels.machine import machine_of
from kpad.kernels.report import describe_region, flops_of
from kpad.kernels.vector_length import add_length_check
from kpad.passes.base import Compilation, Pass
from kpad.symbolic import ceildiv, product, total

_FLOPS_PER_ELEMENT = 16  # what moving an element costs, in the same time
_FLOPS_PER_GRAIN = 1 << 17  # less is done sooner than a second thread can start on it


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
                        if interface.fingerprint not in kernels:
                            kernels[interface.fingerprint] = name = f"{tag.name}_{len(kernels)}"
                            create_executable(name, region, tag, interface, shapes)
                    name = kernels[interface.fingerprint]
                compilation.dispatches.append(describe_region(region, name, shapes))
            except ValueError as problem:
                raise error_at(region, str(problem)) from problem
            if tag is not None:
                _dispatch(name, region, interface, shapes)
                last_tag = tag
        if kernels:
            # IREE's own kernels can only be shared out by IREE's own threads.
            can_join = not any(map(as_contraction, find_ops(module)))
            team.add_host_side(module, machine_of(last_tag), can_join)
            if last_tag.vscale:
                add_length_check(module, last_tag)
        erase_dead_ops(module)


def _dispatch(name: str, region: ir.Operation, interface: Interface, shapes: Shapes) -> None:
    elements = total(product(shapes.of(value)) for value in [*interface.tensors, region.result])
    work = flops_of(region, shapes) + elements * _FLOPS_PER_ELEMENT
    insertion = interface.insertion
    tensors = [*interface.tensors, insertion.target] if insertion else interface.tensors
    replaced = insertion.op if insertion else region
    with ir.InsertionPoint(replaced), region.location:
        grains = shapes.emit(ceildiv(work, _FLOPS_PER_GRAIN))
        operands = [team.load_global(team.TEAM, ir.IntegerType.get_signless(64)), grains]
        operands += [*map(shapes.emit_symbol, interface.symbols), *interface.scalars, *tensors]
        call = flow.DispatchOp(
            [replaced.result.type],
            [arith.minui(team.load_global(team.THREADS, grains.type), grains)],
            ir.ArrayAttr.get([ir.SymbolRefAttr.get([name, name])]),
            operands,
            [size for value in tensors for size in shapes.emit_dynamic(value)],
            shapes.emit_dynamic(insertion.target) if insertion else list(region.opview.result_dims),
            tied_operands=_indices(len(operands) - 1) if insertion else None,
        )
    replace_op(replaced, *call.results)


def _indices(number: int) -> ir.ArrayAttr:
    return ir.ArrayAttr.get([ir.IntegerAttr.get(ir.IndexType.get(), number)])
