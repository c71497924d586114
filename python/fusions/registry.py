"""Every rule, by family. Where two of a stage match one node, the earlier is tried first."""

from kpad.fusions.families import (
    activations,
    arithmetic,
    convolution,
    horizontal,
    matmul,
    norms,
    padding,
    quantized,
    selection,
    shapes,
    splits,
    training,
)
from kpad.fusions.rule import Rule

FAMILIES: dict[str, list[Rule]] = {
    module.__name__.rpartition(".")[2]: [
        item for item in vars(module).values() if isinstance(item, Rule)
    ]
    for module in (
        quantized,
        activations,
        norms,
        convolution,
        padding,
        matmul,
        horizontal,
        arithmetic,
        selection,
        shapes,
        splits,
        training,
    )
}

RULES = [rule for rules in FAMILIES.values() for rule in rules]
