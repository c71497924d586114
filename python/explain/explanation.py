"""Explains an artifact from the IR that it stores, so a loaded model needs no source."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from html import escape
from io import StringIO

from iree.compiler import ir
from rich.console import Console, Group

from kpad.base.signature import input_dim_name
from kpad.base.weights import Array
from kpad.encodings.attention.decomposition import decompose_attentions
from kpad.explain.dispatches import DispatchReader
from kpad.explain.memory_plan import read_memory_plan
from kpad.explain.page import page_of
from kpad.explain.report import Report
from kpad.explain.table import table_of
from kpad.explain.timings import times_of
from kpad.handoff.bytecode import compile_to_stream
from kpad.handoff.generation import generate_kernels
from kpad.handoff.stored import stored_module
from kpad.handoff.workarounds.flags import OWN_BINDINGS
from kpad.handoff.workarounds.kernel_bodies import take_bodies
from kpad.ir.remarks import remarks_of
from kpad.passes.base import Compilation
from kpad.passes.notes import recorded_fusions
from kpad.profiling import profile
from kpad.runtime.artifact import Artifact
from kpad.runtime.seeded_inputs import seeded_inputs

_TEXT_WIDTH = 120


@dataclass(frozen=True, repr=False)
class Explanation(Report):
    """Prints as a table, and shows as a page in a notebook."""

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1) + "\n"

    def to_html(self) -> str:
        return page_of(self)

    def __rich__(self) -> Group:
        return table_of(self)

    def __repr__(self) -> str:
        Console(file=(text := StringIO()), width=_TEXT_WIDTH, force_jupyter=False).print(self)
        return text.getvalue().rstrip()

    def _repr_html_(self) -> str:
        return (
            '<iframe title="kpad explain" sandbox="allow-scripts" '
            f'srcdoc="{escape(self.to_html())}" style="width:100%;height:720px;border:0"></iframe>'
        )


def explain(
    artifact: Artifact,
    name: str,
    shapes: Mapping[str, Sequence[int]] | None = None,
    given: Mapping[str, Array] | None = None,
    is_timed: bool = False,
) -> Explanation:
    """Inputs that are not `given` are seeded as by `kpad run`, with `shapes` where it has them."""
    program, feeds = artifact.program(), seeded_inputs(artifact, shapes, given)
    measured = profile(artifact, feeds) if is_timed else None
    entry = program.signature.entry
    specs = program.signature.inputs
    defaults = {spec.name: artifact.weight(spec.default) for spec in specs if spec.default}
    inputs = {spec.name: (defaults | feeds)[spec.name].shape for spec in specs}
    sizes = {
        input_dim_name(position, axis): size
        for position, shape in enumerate(inputs.values())
        for axis, size in enumerate(shape)
    }
    weight_bytes = sum(data.size for data in artifact.weight_bytes.values())
    with stored_module(program) as resolved:
        generated, compilation = resolved.clone(ip=False).operation, Compilation(program.weights)
        generate_kernels(generated, compilation)
        take_bodies(generated)
        # Bindings are otherwise merged, which hides the buffers in them but does not move any.
        stream = compile_to_stream(generated, program.described(), OWN_BINDINGS)
        decompose_attentions(resolved)  # so that both products of each are listed
        reader = DispatchReader(resolved, entry, compilation.dispatches, sizes)
        dispatches = tuple(reader.dispatches())
        scheduled = ir.Module.parse(stream)
        times, sources = None, reader.sources()
        if measured:
            times = times_of(measured, dispatches, reader.regions(), sources, scheduled.operation)
        return Explanation(
            name,
            program.target,
            inputs,
            tuple(reader.contractions()),
            dispatches,
            recorded_fusions(resolved) | Counter(each.fusion for each in dispatches if each.fusion),
            read_memory_plan(scheduled.operation, entry, list(inputs.values()), weight_bytes),
            # Why an encoding stopped is already given with the operand that it was meant for.
            tuple(each for each in remarks_of(generated) if each.topic != "encoding"),
            {node: source.module for node, source in sources.items() if source.module},
            times,
        )
