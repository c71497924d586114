"""`kpad compile`."""

from argparse import Namespace
from pathlib import Path

from kpad.cli.common import by_name, check_output, compile_model, progress_on_stderr


def main(arguments: Namespace) -> None:
    output = arguments.output or Path(f"{arguments.model.stem}.kpad")
    check_output(output, arguments.model)
    with progress_on_stderr() as progress:
        shapes = by_name("--shape", arguments.shape)
        artifact = compile_model(arguments, progress, shapes)
        artifact.save(output)
    print(f"wrote {output} ({artifact.size / 1e6:.2f} MB) for {artifact.target}")
