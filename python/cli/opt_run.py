"""What `kpad-opt` does with its flags and its input."""

import re
import sys
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from kpad.base.errors import Error
from kpad.base.plugins import load_installed_plugins, load_plugin
from kpad.cli.common import by_name
from kpad.cli.opt_flags import SPLIT_MARKER, parse_flags, pipeline_of
from kpad.cli.opt_listings import listing
from kpad.cli.opt_printing import Printer
from kpad.cli.opt_reports import Statistics, pipeline_report, timing_report
from kpad.importers.mlir.reader import decode, read_source
from kpad.importers.onnx.reader import is_graph_file
from kpad.options import MlirOptions
from kpad.pipelines import Module, Pipeline, parse, read
from kpad.pipelines.diagnostics import unmet_expectations, with_source_lines
from kpad.pipelines.mlir_pass import MlirPass
from kpad.pipelines.parameter_output import check_archive_name
from kpad.pipelines.pipeline import name_of
from kpad.pipelines.runner import Runner
from kpad.runtime.files import atomic_write, check_writable


def run(argv: Sequence[str]) -> int:
    arguments, pass_flags = parse_flags(argv)
    load_installed_plugins()
    for plugin in arguments.load_plugin:
        load_plugin(plugin)
    if text := listing(arguments):
        print(text)
        return 0
    return _Run(arguments, pipeline_of(arguments, pass_flags)).process_input()


class _Run:
    def __init__(self, arguments: Namespace, pipeline: Pipeline) -> None:
        self._arguments, self._pipeline = arguments, _handing_on_flags(pipeline, arguments)
        self._name = "<stdin>" if arguments.input == "-" else arguments.input
        self._printer = Printer(arguments)
        self._statistics = Statistics(pipeline) if arguments.mlir_pass_statistics else None
        self._seconds: dict[str, float] = defaultdict(float)
        self._failed = False

    def process_input(self) -> int:
        arguments = self._arguments
        output = None if arguments.output == "-" else Path(arguments.output)
        if output:
            check_writable(output)
        if arguments.write_parameters:
            check_archive_name(arguments.write_parameters)
            given = MlirOptions.of(None, arguments.parameters).archives
            if any(arguments.write_parameters.resolve() == each.path.resolve() for each in given):
                raise Error("--write-parameters would overwrite an archive that is read")
            if arguments.split_input_file:
                raise Error("--write-parameters is for one module, not for --split-input-file")
        for problem in self._printer.unused_filters(self._pipeline):
            _say(f"kpad-opt: warning: {problem}")
        if arguments.dump_pass_pipeline:
            _say(pipeline_report(self._pipeline))
        data = f"{SPLIT_MARKER}\n".encode().join(map(self._process, self._sources()))
        if arguments.mlir_timing:
            _say(timing_report(self._seconds))
        if self._statistics:
            _say(self._statistics.report(arguments.mlir_pass_statistics_display))
        if output is None:
            sys.stdout.flush()  # what a pass has printed comes first
            sys.stdout.buffer.write(data)
        elif not self._failed:
            with atomic_write(output) as file:
                file.write(data)
        return int(self._failed)

    def _sources(self) -> Iterator[str | bytes | None]:
        """Each part of a text keeps its line numbers. None stands for a file that `read` takes."""
        arguments, path = self._arguments, Path(self._name)
        if arguments.input == "-":
            if arguments.shape:
                raise Error("--shape is for a model's file, not for standard input")
            text = decode(sys.stdin.buffer.read(), self._name)
        elif arguments.shape or is_graph_file(path):
            yield None
            return
        else:
            text = read_source(path)
        if isinstance(text, bytes) or not arguments.split_input_file:
            yield text
            return
        skipped = 0
        for part in re.split(rf"(?m)^{SPLIT_MARKER}[ \t\r]*$", text):
            yield "\n" * skipped + part
            skipped += part.count("\n")

    def _process(self, source: str | bytes | None) -> bytes:
        messages: list[str] = []
        data, errors, text = b"", [], source if isinstance(source, str) else ""
        try:
            module = self._read(source)
            if source is None:  # Those in MLIR input were shown by the run that wrote them.
                messages += module.remarks
            self._run_passes(module, messages)
            printed = self._printer.output(module)
            if self._arguments.write_parameters:
                module.write_parameters(self._arguments.write_parameters)
            data = printed
        except Error as failure:
            errors = str(failure).splitlines()
            if ": error: " not in errors[0]:
                errors[0] = f"kpad-opt: error: {errors[0]}"
        messages += errors
        if self._arguments.verify_diagnostics:
            messages = errors = list(unmet_expectations(messages, self._name, text))
        for line in with_source_lines(messages, self._name, text):
            _say(line)
        self._failed |= bool(errors)
        return data

    def _read(self, source: str | bytes | None) -> Module:
        arguments, target = self._arguments, self._pipeline.target
        choices = {"function": arguments.function, "parameters": arguments.parameters}
        if source is not None:
            return parse(source, self._name, **choices)
        shapes = by_name("--shape", arguments.shape)
        return read(self._name, target.name if target else None, shapes=shapes, **choices)

    def _run_passes(self, module: Module, remarks: list[str]) -> None:
        """Changes the module in place, so that it can be printed as a failed pass has left it."""
        arguments, statistics, checker = self._arguments, self._statistics, None
        if arguments.verify_numerics:
            checker = module.numerics_checker(arguments.dynamic_size)
        runner = Runner(self._pipeline, self._name, _say, arguments.verify_each)
        with runner.expecting_change(module.operation):
            for number, step in enumerate(self._pipeline):
                name, earlier = name_of(step), Counter(module.remarks)
                counting = statistics.counting(number, module) if statistics else nullcontext()
                with self._printer.dumping(step, module), counting:
                    self._seconds[name] += runner.run(step, module.operation, module.compilation)
                remarks += (Counter(module.remarks) - earlier).elements()
                if checker:
                    checker.check(name, *module.runnable())


def _handing_on_flags(pipeline: Pipeline, arguments: Namespace) -> Pipeline:
    """MLIR's passes run in `iree-opt`, which has to be told too."""
    flags = (
        f"--verify-each={int(arguments.verify_each)}",
        f"--mlir-pass-statistics={int(arguments.mlir_pass_statistics)}",
    )
    return pipeline.with_each(lambda s: replace(s, flags=flags) if isinstance(s, MlirPass) else s)


def _say(text: str) -> None:
    print(text, file=sys.stderr)
