"""What a checkpoint calls the tensors of one layer's mixture of experts."""

from typing import NamedTuple

from kpad.llm.description import Config, Experts
from kpad.llm.tensors import Tensors


class ExpertMatrices(NamedTuple):
    """One product's weights: a tensor that holds all the experts, or else some for each."""

    shape: tuple[int, int, int]  # of them all, stacked: [expert, output, input]
    whole: str | None
    parts: list[list[str]]  # by expert, unless there is a `whole`; their outputs are stacked
    part_rows: int


class ExpertNames(NamedTuple):
    router: str  # within the layer, and without ".weight"
    gate_up: ExpertMatrices
    down: ExpertMatrices


def expert_names(config: Config, experts: Experts, tensors: Tensors, layer: str) -> ExpertNames:
    """`layer` is the prefix of the layer's tensors."""
    # A checkpoint may be saved under the names that transformers uses in memory.
    module = "mlp" if f"{layer}.mlp.gate.weight" in tensors else experts.module
    prefix, (gate, up, down) = f"{layer}.{module}.experts", experts.projections

    def matrices(whole: str, parts: list[str], rows: int, depth: int) -> ExpertMatrices:
        shape = experts.count, len(parts) * rows, depth
        if f"{prefix}.{whole}" in tensors:
            return ExpertMatrices(shape, f"{prefix}.{whole}", [], rows)
        keys = [[f"{prefix}.{n}.{part}.weight" for part in parts] for n in range(experts.count)]
        return ExpertMatrices(shape, None, keys, rows)

    return ExpertNames(
        f"{module}.gate",
        matrices("gate_up_proj", [gate, up], experts.width, config.width),
        matrices("down_proj", [down], config.width, experts.width),
    )
