"""Each rule's cases, from cases/, against ONNX Runtime with its optimizations off."""

import importlib

import pytest
from fusions.fusion_cases import (
    Fires,
    Stays,
    check,
    optimized,
    with_each_constant_overridden,
    with_each_intermediate_returned,
)
from onnx_text import parse

from kpad.fusions.registry import FAMILIES, RULES

CASES = [
    case for name in FAMILIES for case in importlib.import_module(f"fusions.cases.{name}").CASES
]
FIRING = [case for case in CASES if isinstance(case, Fires)]


def label(case):
    return f"{case.rule}: {case.name}"


@pytest.mark.parametrize("kind", [Fires, Stays])
def test_every_rule_has_a_case(kind):
    assert {case.rule for case in CASES if isinstance(case, kind)} == {rule.name for rule in RULES}


@pytest.mark.parametrize("case", CASES, ids=label)
def test_case(case, caplog):
    check(case, caplog)


@pytest.mark.parametrize("case", FIRING, ids=label)
def test_intermediates_can_be_outputs_and_constants_can_be_defaults(case):
    model = parse(case.text, case.opset)
    for variant in with_each_intermediate_returned(model):
        optimized(variant)
    for variant, feeds in with_each_constant_overridden(model):
        optimized(variant, feeds)
