"""Turns schedules into trials: builds them here, and has an executor's workers measure them."""

import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from typing import TypeAlias, TypeVar

import numpy as np

from kpad.base.cores import usable_cpus
from kpad.base.dtypes import dtype_named
from kpad.base.errors import Error
from kpad.base.weights import Array
from kpad.encodings.formats import Rotated
from kpad.options import Padding
from kpad.passes.plan.schedule_space import schedule_of
from kpad.passes.plan.tuning_log import Schedule, Trial
from kpad.passes.plan.tuning_machine import Machine
from kpad.targets import find_target
from kpad.tuning.building import Builder, build_reference
from kpad.tuning.contests import Case, Code, Contest, Outcome
from kpad.tuning.emulation import Emulator
from kpad.tuning.extraction import Kernel, size_at
from kpad.tuning.timing import results_of
from kpad.tuning.verdicts import standings
from kpad.tuning.worker import SANDBOX, measure

T = TypeVar("T")
Batch: TypeAlias = tuple[Kernel, Sequence[Schedule]]
Codes: TypeAlias = list[Code | str]  # the default's and then a batch's, or why one has none

_ROTATED_TOLERANCE = 3e-2  # the reference does not round the activations
_MOST_BUILDERS = 8  # they share the GIL while they generate kernels
_REFERENCE_SECONDS = 300


@dataclass(frozen=True)
class Result:
    """Each list starts with the default schedule."""

    trials: list[Trial]
    outcomes: list[Outcome]


@dataclass
class Laboratory:
    executor: Executor
    machine: Machine
    padding: Padding = "auto"
    emulator: Emulator | None = None
    cold_bytes: int = 0
    timeout: float = 60  # for one call of a kernel or a model
    builders: int = field(default_factory=lambda: min(len(usable_cpus()), _MOST_BUILDERS))
    _builders: dict[str, Builder] = field(default_factory=dict)
    _cases: dict[str, list[Case] | str] = field(default_factory=dict)

    def run(self, batches: Sequence[Batch], rounds: int, seconds: float) -> list[Result]:
        """Everything is built before anything is timed, since the two may share a machine."""
        return self.time(batches, self.build(batches), rounds, seconds)

    def time(
        self, batches: Sequence[Batch], built: Sequence[Codes], rounds: int, seconds: float
    ) -> list[Result]:
        contests = [
            self._contest(kernel, codes, rounds, seconds)
            for (kernel, _), codes in zip(batches, built, strict=True)
        ]
        answers = iter(self.hold([contest for contest in contests if contest]))
        return [
            self._result(batch, codes, *(next(answers) if contest else (self.machine.cpu, [])))
            for batch, codes, contest in zip(batches, built, contests, strict=True)
        ]

    def build(self, batches: Sequence[Batch]) -> list[Codes]:
        target = find_target(self.machine.target)
        new = {k.site.key: k for k, _ in batches if k.site.key not in self._builders}
        self._builders |= {
            key: Builder(kernel, target, self.padding) for key, kernel in new.items()
        }
        jobs = [
            partial(
                self._builders[kernel.site.key].build, [schedule_of(kernel.site.tag), *schedules]
            )
            for kernel, schedules in batches
        ]
        with ThreadPoolExecutor(self.builders) as pool:
            built, cases = pool.map(lambda job: job(), jobs), pool.map(_cases_for, new.values())
            self._cases.update(zip(new, cases, strict=True))
            return list(built)

    def hold(self, contests: Sequence[Contest]) -> list[tuple[str, list[Outcome]]]:
        """The CPU that measured each, and its outcomes."""
        futures = [submit(self.executor, measure, c, self.timeout, self.emulator) for c in contests]
        # A contest may be held again in parts, and wait for others on its machine.
        patience = sum(
            (len(c.codes) + 2) * (c.seconds + len(c.cases) * self.timeout) for c in contests
        )
        return [result_of(future, patience) for future in futures]

    def _contest(self, kernel: Kernel, codes: Codes, rounds: int, seconds: float) -> Contest | None:
        cases = self._cases[kernel.site.key]
        if isinstance(codes[0], str) or isinstance(cases, str):
            return None
        sound, types = [code for code in codes if isinstance(code, Code)], [kernel.result_type]
        threads, cold = self.machine.threads, self.cold_bytes
        contest = Contest(sound, cases, types, threads, rounds, seconds, cold_bytes=cold)
        is_rotated = isinstance(kernel.site.weights, Rotated)
        return replace(contest, tolerance=_ROTATED_TOLERANCE) if is_rotated else contest

    def _result(self, batch: Batch, codes: Codes, cpu: str, measured: list[Outcome]) -> Result:
        (kernel, schedules), rest = batch, iter(measured)
        cases = self._cases[kernel.site.key]
        unmeasured = Outcome([], cases if isinstance(cases, str) else "the default has no code")
        outcomes = [Outcome([], c) if isinstance(c, str) else next(rest, unmeasured) for c in codes]
        blank = Trial(replace(self.machine, cpu=cpu), kernel.site.key, sizes_of(kernel), {}, [], [])
        if outcomes[0].failure:  # then nothing is known about the others
            schedules, outcomes = [], outcomes[:1]
        trials = [
            replace(blank, schedule=schedule, failure=outcome.failure)
            if outcome.failure
            else replace(
                blank,
                schedule=schedule,
                seconds=[short(statistics.median(times)) for times in outcome.seconds],
                speedups=list(map(short, gains)),
            )
            for schedule, outcome, gains in zip(
                [schedule_of(kernel.site.tag), *schedules],
                outcomes,
                standings(outcomes),
                strict=True,
            )
        ]
        return Result(trials, outcomes)


def sizes_of(kernel: Kernel) -> list[list[int]]:
    return [list(astuple(sizes)) for sizes in kernel.sizes]


def submit(executor: Executor, function: Callable[..., T], *arguments: object) -> Future[T]:
    try:
        return executor.submit(function, *arguments)
    except RuntimeError as failure:
        raise Error(f"the executor takes no work: {failure}") from None


def result_of(future: Future[T], timeout: float) -> T:
    try:
        return future.result(timeout)
    except Error:
        raise
    except TimeoutError:
        raise Error(f"no worker has answered in {timeout:.0f} s") from None
    except Exception as failure:  # each kind of executor has its own
        raise Error(f"a worker failed: {str(failure) or repr(failure)}") from None


def _cases_for(kernel: Kernel) -> list[Case] | str:
    """Inputs with the reference's results, or why there are none."""
    source = np.random.default_rng(0)
    inputs = [
        [
            _values([size_at(n, point) for n in shape], kind, source)
            for shape, kind in kernel.arguments
        ]
        for point in kernel.points
    ]
    try:
        code, types = build_reference(kernel), [kernel.result_type]
        return list(
            map(
                Case,
                inputs,
                SANDBOX.call(results_of, code, inputs, types, timeout=_REFERENCE_SECONDS),
            )
        )
    except Error as failure:
        return f"there is no reference: {failure}"


def _values(shape: list[int], kind: str, source: np.random.Generator) -> Array:
    """Floats are 1 or -1, which round only if rotated. Wide integers may be indices or masks."""
    if kind == "int8":
        return source.integers(-128, 128, shape, np.int8)
    if "float" not in kind:
        return np.ones(shape, kind)
    return np.asarray(2 * source.integers(0, 2, shape, np.int8) - 1).astype(dtype_named(kind))


def short(number: float) -> float:
    return float(f"{number:.4g}")
