"""Wraps a kernel's body in the `stream.executable` that IREE compiles."""

from collections.abc import Callable

from iree.compiler import ir
from iree.compiler.dialects import builtin, func, stream

from kpad.ir.arithmetic import index_constant
from kpad.ir.kernel_tag import KernelTag
from kpad.ir.shapes import Shapes
from kpad.kernels.attention import generate_attention
from kpad.kernels.bindings import Binding
from kpad.kernels.builder import Builder
from kpad.kernels.evaluator import Evaluator
from kpad.kernels.interface import Interface
from kpad.kernels.matmul import generate_matmul
from kpad.kernels.rows import generate_rows, write_zeros
from kpad.kernels.sharing import WORKGROUP, WORKGROUPS

_GENERATORS: dict[str, Callable[[Evaluator, KernelTag], None]] = {
    "attention": generate_attention,
    "matmul": generate_matmul,
    "rows": generate_rows,
}


def create_executable(
    name: str, region: ir.Operation, tag: KernelTag, interface: Interface, shapes: Shapes
) -> None:
    """Its workload is the number of workgroups. The export has the executable's name."""
    executable = stream.ExecutableOp(name, sym_visibility="private")
    index, binding = ir.IndexType.get(), ir.Type.parse("!stream.binding")
    with ir.InsertionPoint(executable.regions[0].blocks.append()):
        export = stream.ExecutableExportOp(name, name)
        with ir.InsertionPoint(count := export.regions[0].blocks.append(index)):
            stream.ReturnOp([count.arguments[0], index_constant(1), index_constant(1)])
        with ir.InsertionPoint(builtin.ModuleOp().body):
            types = [index] * len(interface.symbols) + [v.type for v in interface.scalars]
            types += [binding] * (len(interface.tensors) + 1)
            with ir.InsertionPoint(entry := func.FuncOp(name, (types, [])).add_entry_block()):
                evaluator = _open(entry, region, tag, interface, shapes)
                _GENERATORS[tag.name](evaluator, tag)
                write_zeros(evaluator)
                func.ReturnOp([])
        stream.ExecutableEndOp()


def _open(
    entry: ir.Block, region: ir.Operation, tag: KernelTag, interface: Interface, shapes: Shapes
) -> Evaluator:
    b, arguments = Builder(entry), iter(entry.arguments)
    x_axis = ir.IntegerAttr.get(b.index_type, 0)
    b.define(WORKGROUP, stream.DispatchWorkgroupIDOp(x_axis).result)
    b.define(WORKGROUPS, stream.DispatchWorkgroupCountOp(x_axis).result)
    for name in interface.symbols:
        b.define(name, next(arguments))
    scalars = {value: next(arguments) for value in interface.scalars}
    insertion = interface.insertion
    *inputs, output = (
        Binding.open(b, next(arguments), value.type, shapes.of(value))
        for value in [*interface.tensors, insertion.target if insertion else region.result]
    )
    if insertion:
        output = insertion.window(output, shapes.of(region.result))
    bindings = dict(zip(interface.tensors, inputs, strict=True))
    return Evaluator(b, region, shapes, tag.lanes, bindings, scalars, output)
