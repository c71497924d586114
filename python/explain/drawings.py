"""The dispatch graph and the memory plan, as SVG."""

from collections.abc import Sequence
from html import escape
from itertools import accumulate

from kpad.explain import wording
from kpad.explain.report import Dispatch, MemoryPlan

ROW = 26  # pixels; the page lists the dispatches beside the graph at this pitch
_LANE = 14
_CHART_WIDTH, _CHART_HEIGHT = 1000, 260


def dispatch_graph(dispatches: Sequence[Dispatch]) -> str:
    """One row for each dispatch. A result runs down a lane until its last reader."""
    last_reader = {source: n for n, each in enumerate(dispatches) for source in each.reads}
    lanes = _assign_lanes(len(dispatches), last_reader)

    def centre(number: int) -> tuple[int, int]:
        return (lanes[number] + 1) * _LANE, number * ROW + ROW // 2

    edges, dots = [], []
    for number, dispatch in enumerate(dispatches):
        x, y = centre(number)
        for source in dispatch.reads:
            (from_x, from_y), bend = centre(source), y - ROW * 2 // 3
            kind = "edge padded" if dispatches[source].writes_padding else "edge"
            path = f"M{from_x} {from_y}V{bend}Q{from_x} {y} {x} {y}"
            edges.append(
                f'<path class="{kind}" data-from="{source}" data-to="{number}" d="{path}"/>'
            )
        dots.append(f'<circle class="{kind_of(dispatch)}" cx="{x}" cy="{y}" r="5"/>')
    size = f'width="{(max(lanes, default=0) + 2) * _LANE}" height="{len(dispatches) * ROW}"'
    return f'<svg {size} role="img" aria-label="Dispatch graph">{"".join(edges + dots)}</svg>'


def kind_of(dispatch: Dispatch) -> str:
    kind = dispatch.kernel.partition("_")[0]
    if dispatch.only_copies_for_encoding:
        return "copy"
    return kind if kind in ("matmul", "attention") else "other"


def _assign_lanes(count: int, last_reader: dict[int, int]) -> list[int]:
    busy_until: list[int] = []
    lanes = []
    for number in range(count):
        lane = next((n for n, end in enumerate(busy_until) if end <= number), len(busy_until))
        busy_until[lane : lane + 1] = [last_reader.get(number, number)]
        lanes.append(lane)
    return lanes


def memory_chart(memory: MemoryPlan) -> str:
    """Time runs to the right and addresses upwards, with the arenas stacked."""
    total, steps = wording.total_bytes(memory.arena_bytes), sum(memory.commands.values())
    if not total:
        return ""
    bases = [0, *accumulate(size or 0 for size in memory.arena_bytes)]
    across, up, boxes = _CHART_WIDTH / steps, _CHART_HEIGHT / total, []
    for buffer in memory.buffers:
        if buffer.offset is not None and buffer.size is not None:
            top = _CHART_HEIGHT - (bases[buffer.arena] + buffer.offset + buffer.size) * up
            span = buffer.last_command - buffer.first_command + 1
            boxes.append(
                f'<rect class="{escape(buffer.writer.partition("_")[0])}" '
                f'x="{buffer.first_command * across:.1f}" y="{top:.1f}" '
                f'width="{span * across:.1f}" height="{max(buffer.size * up, 1):.1f}">'
                f"<title>{escape(buffer.writer)}: {wording.bytes_text(buffer.size)}, commands "
                f"{buffer.first_command} to {buffer.last_command}</title></rect>"
            )
    return (
        f'<svg class="memory" viewBox="0 0 {_CHART_WIDTH} {_CHART_HEIGHT}" role="img" '
        f'aria-label="Memory plan">{"".join(boxes)}</svg><p class="dim">Each box is a buffer. '
        f"Commands run to the right; addresses rise from 0 to {wording.bytes_text(total)}.</p>"
    )
