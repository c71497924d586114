"""A sample of the graphs that tools/check_random_graphs.py compares with ONNX Runtime."""

import onnx
import pytest
from graph_generator.comparison import compare, reference_results
from graph_generator.graphs import LEAST_OPS, MOST_OPS, RUNS, generate
from graph_generator.scopes import all_nodes, count_ops

SAMPLE = range(16)
FAULTS_OF_IREE = [739, 755, 823]  # these seeds have branches that it got wrong or refused
CONTROL_FLOW = {"If", "Loop", "Scan"}


@pytest.mark.parametrize("seed", [*SAMPLE, *FAULTS_OF_IREE])
def test_a_random_graph(seed):
    case = generate(seed)
    verdict = compare(case, reference_results(case))
    assert (verdict.failures, verdict.refusals, verdict.matched) == ([], [], len(RUNS))


def test_the_sample_is_valid_and_has_nested_control_flow():
    outer, inner = set(), set()
    for seed in SAMPLE:
        model = generate(seed).model
        onnx.checker.check_model(model, full_check=True)
        assert model == generate(seed).model
        assert LEAST_OPS <= count_ops(model.graph.node) <= MOST_OPS
        for node in model.graph.node:
            outer.add(node.op_type)
            inner.update(nested.op_type for nested in list(all_nodes([node]))[1:])
    assert outer >= CONTROL_FLOW and inner & CONTROL_FLOW


def test_a_wrong_result_is_noticed():
    case = generate(0)
    references = reference_results(case)
    references[0] = [x + 1e-4 if x.dtype.kind == "f" else x for x in references[0]]
    [failure] = compare(case, references).failures
    assert "is off by 0.0001" in failure
