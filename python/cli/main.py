"""The `kpad` command: its arguments, and how it ends."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from kpad.base.plugins import load_plugin
from kpad.cli import chat, generate, language_models, serve, tune
from kpad.cli.ending import exit_status


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    return exit_status("kpad", lambda: _run(arguments))


def _run(arguments: argparse.Namespace) -> int | None:
    for path in getattr(arguments, "plugin", ()):
        load_plugin(path)
    if getattr(arguments, "pipeline", None) is not None and arguments.target in ("cpu", []):
        from kpad.pipelines.custom import target_of

        target = target_of(arguments.pipeline)
        arguments.target = [target] if arguments.command == "compile" else target
    # Each command imports only what it needs: `run` on an artifact loads no compiler.
    status: int | None = importlib.import_module(f"kpad.cli.{arguments.command}").main(arguments)
    return status


def parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, equals, sizes = text.rpartition("=")
    dims = sizes.lower().replace(",", "x").split("x") if sizes else []
    if not equals or not all(dim.strip().isdecimal() for dim in dims):
        raise argparse.ArgumentTypeError(f"{text!r} is not like input_ids=1x128")
    return name, tuple(map(int, dims))


def parse_archive(text: str) -> str | dict[str, str]:
    scope, equals, path = text.partition("=")
    return {scope: path} if equals and not os.path.isfile(text) else text


def add_mlir_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--function", metavar="NAME", help="which of MLIR's public functions")
    parser.add_argument(
        "--parameters",
        type=parse_archive,
        action="append",
        default=[],
        metavar="[SCOPE=]FILE",
        help="the values of MLIR's named parameters: an .irpa, .safetensors or .gguf file",
    )


def positive_int(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def parse_seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 1 << 64:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2**64 - 1")
    return int(text)


def _add_check_arguments(parser: argparse.ArgumentParser) -> None:
    add, several = parser.add_argument, partial(parser.add_argument, action="extend", nargs="+")
    several(
        "--input",
        default=[],
        metavar="NAME=FILE.npy",
        help="an input, or FILE.npz with inputs by name; the others get seeded values",
    )
    several(
        "--fixed-shape",
        type=parse_shape,
        default=[],
        metavar="NAME=1x128",
        help="fix an input's shape, as --shape does for compile",
    )
    add("--tolerance", type=float, metavar="T", help="the most error of any node or output")
    add(
        "--reference",
        choices=["onnxruntime", "onnx"],
        help="default: ONNX Runtime if it is installed, or else ONNX's own evaluator",
    )
    add("--top", type=positive_int, default=10, metavar="N", help="nodes to list; default: 10")
    add(
        "--max-megabytes",
        type=positive_int,
        default=1024,
        metavar="N",
        help="of inner values to hold at once; less takes more compiles (default: 1024)",
    )
    add("--json", type=Path, metavar="FILE", help="also write every node's errors there")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kpad", description="A compiler for neural networks.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, model: str | None = None) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=purpose, description=purpose)
        if model:
            subparser.add_argument("model", type=Path, metavar="MODEL", help=model)
        return subparser

    source = "an ONNX model, a .tflite file, a SavedModel folder or MLIR (.mlir, .mlirbc)"
    compile_ = command(
        "compile",
        "compile a model into a .kpad artifact, or for use without Python",
        f"{source}, or a language model's folder or Hugging Face id",
    )
    run = command("run", "run a model once", f"a .kpad artifact, {source}")
    bench = command("bench", "check and time a model against other engines", source)
    check = command("check", "compare a model with a reference, node by node", source)
    _add_check_arguments(check)
    optimize = command("optimize", "write the fused graph as ONNX", "an ONNX model")
    demo = command("demo", "compile, check and time a LLaMA-style block")
    explain = command(
        "explain",
        "show how a model is padded, fused and laid out, and where its time goes",
        f"a .kpad artifact, {source}",
    )
    generate_ = command("generate", "generate text with a LLaMA-family checkpoint")
    generate.add_arguments(generate_)
    chat_ = command("chat", "talk with a language model in the terminal")
    chat.add_arguments(chat_)
    serve_ = command("serve", "serve a language model over OpenAI's HTTP API")
    serve.add_arguments(serve_)
    tune_ = command("tune", "search for faster schedules of a model's kernels", source)
    tune.add_arguments(tune_)
    targets = command("targets", "list the targets, and say which can run here")

    compile_.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: MODEL's name, here"
    )
    compile_.add_argument(
        "--emit",
        choices=["kpad", "so", "c", "vmfb", "asm"],
        default="kpad",
        help="kpad: an artifact (the default); so: a shared library, or for another CPU an object, "
        "with a C header; c: the same as C source and an object; vmfb: a module for IREE's tools; "
        "asm: the kernels' code",
    )
    compile_.add_argument("--name", help="starts the names in the C header; default: FILE's name")
    compile_.add_argument(
        "--target",
        action="append",
        default=[],
        help="cpu (this machine; the default), or one that `kpad targets` lists; "
        "repeat it for an artifact that picks the best when it is loaded",
    )
    for subparser in (explain, run, bench, check, generate_, chat_, serve_, tune_):
        subparser.add_argument(
            "--target",
            default="cpu",
            help="cpu (this machine; the default), or one that `kpad targets` lists",
        )
    for subparser in (compile_, explain, run, bench, check, tune_):
        add_mlir_arguments(subparser)
        subparser.add_argument(
            "--vscale",
            type=positive_int,
            metavar="N",
            help="specialize scalable vectors for a length of N times 128 bits",
        )
    explain.add_argument("--json", type=Path, metavar="FILE", help="write the report as JSON")
    explain.add_argument("--html", type=Path, metavar="FILE", help="write it as one web page")
    explain.add_argument(
        "--profile", action="store_true", help="time each dispatch, and say what to fix first"
    )
    optimize.add_argument("-o", "--output", type=Path, metavar="FILE", required=True)
    for subparser in (explain, run):
        subparser.add_argument(
            "--input",
            action="extend",
            nargs="+",
            default=[],
            metavar="NAME=FILE.npy",
            help="an input; the others get seeded values",
        )
    run.add_argument("--output", type=Path, metavar="FILE.npz", help="where to save the outputs")

    language_models.add_no_calibration(compile_)
    for subparser, purpose in [
        (compile_, "fix an input's shape; other dims stay dynamic"),
        (explain, "fix an input's shape; other dims stay dynamic"),
        (tune_, "fix an input's shape, as for compile; other dims stay dynamic"),
        (run, "the shape of a seeded input"),
        (check, "the shape of a seeded input; the compiled dims stay dynamic"),
        (bench, "the shape of a seeded input; kpad's dims stay dynamic"),
    ]:
        subparser.add_argument(
            "--shape",
            type=parse_shape,
            action="extend",
            nargs="+",
            default=[],
            metavar="NAME=1x128",
            help=purpose,
        )
        subparser.add_argument(
            "--padding",
            choices=["auto", "always", "never"],
            default="auto",
            help="when to pad matmul operands (default: auto, where it pays)",
        )
    for subparser in (
        compile_,
        explain,
        run,
        bench,
        check,
        generate_,
        chat_,
        serve_,
        tune_,
        targets,
    ):
        subparser.add_argument(
            "--plugin",
            type=Path,
            action="append",
            default=[],
            metavar="FILE.py",
            help="run a Python file that registers custom operators, targets or passes",
        )
    for subparser in (compile_, explain, run, bench, check):
        subparser.add_argument(
            "--tuning-log",
            type=Path,
            metavar="FILE",
            help="use the schedules that `kpad tune` chose",
        )
        subparser.add_argument(
            "--tuning-cpu",
            metavar="NAME",
            help="whose schedules, if the log's are for other machines",
        )
    for subparser in (compile_, explain, run, bench, check):
        subparser.add_argument(
            "--pipeline",
            metavar="TEXT",
            help="the passes to run in place of the target's own, as in 'canonicalize,cpu'",
        )
    for subparser in (compile_, explain, run, bench, check, tune_):
        subparser.add_argument(
            "--precision",
            choices=["f32", "bf16", "f16", "int8", "int4"],
            default="f32",
            help="of the operands of matmuls and convolutions; all but the default f32 are lossy",
        )
        subparser.add_argument(
            "--calibrate",
            type=Path,
            action="extend",
            nargs="+",
            default=[],
            metavar="FILE.npz",
            help="with int8: sample inputs by name, from which the activations' scales are fixed"
            + ("; for a language model at int4: a text file" if subparser is compile_ else ""),
        )
    for subparser, purpose in [
        (run, "makes random ops draw the same numbers each time"),
        (bench, "makes kpad's random ops draw the same numbers each time"),
        (compile_, "with --emit so, c or vmfb: the seed that random ops start from"),
    ]:
        subparser.add_argument("--seed", type=parse_seed, metavar="N", help=purpose)
    for subparser in (run, bench, check, demo, tune_):
        subparser.add_argument(
            "--threads", type=positive_int, metavar="N", help="default: every usable core"
        )
    for subparser, default in [
        (bench, "those installed, or none with --profile"),
        (demo, "onnxruntime and openvino, if installed"),
    ]:
        subparser.add_argument(
            "--peers",
            metavar="A,B",
            help=f"onnxruntime, openvino, iree, iree-data-tiling, or none (default: {default}); "
            "a GPU has peers of its own",
        )

    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    bench.add_argument(
        "--torch-program",
        type=Path,
        metavar="FILE.pt2",
        help="the same model from torch.export, for PyTorch as a peer on cuda",
    )
    bench.add_argument("--rounds", type=positive_int, default=9, metavar="N", help="default: 9")
    bench.add_argument("--memory", action="store_true", help="report peak resident memory")
    bench.add_argument("--profile", action="store_true", help="report the time of each kernel")
    return parser


if __name__ == "__main__":
    sys.exit(main())
