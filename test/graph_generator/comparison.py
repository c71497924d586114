"""Compiles a case once, and compares each run with ONNX Runtime's at one and two threads."""

from dataclasses import dataclass, field

import numpy as np
import onnxruntime

import kpad

from .scopes import MOST_ERROR

THREADS = (1, 2)


@dataclass
class Verdict:
    matched: int = 0  # runs
    refusals: list[str] = field(default_factory=list)  # ONNX Runtime's, one for each run
    failures: list[str] = field(default_factory=list)


def reference_results(case):
    """For each run, ONNX Runtime's outputs or the text of its error."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_mem_reuse = False
    session, results = None, []
    for feeds in case.runs:
        try:
            session = session or onnxruntime.InferenceSession(
                case.model.SerializeToString(), options
            )
            results.append(session.run(None, feeds))
        except Exception as refusal:  # its error classes have no other base
            results.append(str(refusal))
    return results


def compare(case, references):
    verdict = Verdict()
    try:
        models = [kpad.compile(case.model, threads=threads) for threads in THREADS]
    except kpad.Error as failure:
        return Verdict(failures=[f"it does not compile: {failure}"])
    for number, (feeds, expected) in enumerate(zip(case.runs, references, strict=True)):
        if isinstance(expected, str):
            verdict.refusals.append(f"run {number}: {expected}")
            continue
        faults = [
            f"run {number}, {model.threads} threads: {fault}"
            for model in models
            for fault in _faults(case, model, feeds, expected)
        ]
        verdict.failures += faults[:1]
        verdict.matched += not faults
    return verdict


def _faults(case, model, feeds, expected):
    given = {name: data.copy() for name, data in feeds.items()}
    try:
        actual = model.run(None, given)
    except kpad.Error as failure:
        yield str(failure)
        return
    for name, data in feeds.items():
        if not np.array_equal(data, given[name]):
            yield f"the call changed its input {name}"
    for output, ours, theirs in zip(case.model.graph.output, actual, expected, strict=True):
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            yield f"{output.name} is {ours.dtype}{ours.shape}, not {theirs.dtype}{theirs.shape}"
            continue
        difference = np.abs(ours.astype(np.float64) - theirs.astype(np.float64)).max(initial=0)
        if not difference <= (0 if output.name in case.exact_outputs else MOST_ERROR):
            yield f"{output.name} is off by {difference:.3g}"
