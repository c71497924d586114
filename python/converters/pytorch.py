"""PyTorch modules, and the backend for `torch.compile`."""

import contextlib
import io
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import onnx

import kpad
from kpad.errors import Error
from kpad.frontend.graphs import first_line

_KEPT_VARIANTS = 16


def export_module(module: Any, example_inputs: Any, dynamic_shapes: Any = None) -> onnx.ModelProto:
    """`dynamic_shapes` is as for `torch.export.export`. Other dims keep the examples' sizes."""
    try:
        import torch
    except ImportError:
        raise Error("example_inputs is for PyTorch modules: pip install 'kpad[torch]'") from None
    if not isinstance(module, torch.nn.Module):
        raise Error(f"example_inputs is for a torch.nn.Module, not {type(module).__name__}")
    if example_inputs is None:
        raise Error("a PyTorch module needs example_inputs, a tuple of tensors to trace it with")
    examples = (
        tuple(example_inputs) if isinstance(example_inputs, list | tuple) else (example_inputs,)
    )
    try:
        with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()):
            program = torch.export.export(module, examples, dynamic_shapes=dynamic_shapes)
            signature = program.run_decompositions({}).graph_signature
            changed = [
                *signature.buffers_to_mutate.values(),
                *signature.user_inputs_to_mutate.values(),
            ]
            if not changed:
                exported = torch.onnx.export(program, dynamic_shapes=dynamic_shapes, dynamo=True)
                proto: onnx.ModelProto = exported.model_proto
                return proto
    except Exception as failure:  # tracing runs the user's code
        raise Error(f"PyTorch could not export the module: {first_line(failure)}") from failure
    raise Error(f"the module changes '{changed[0]}' in place, which kpad cannot; is it in eval()?")


def backend(graph: Any, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """For inference. It compiles for each set of shapes, with the parameters as constants."""
    import torch

    variants: OrderedDict[Hashable, tuple[kpad.Model, Sequence[Any]]] = OrderedDict()

    def is_data(argument: Any) -> bool:
        return isinstance(argument, torch.Tensor) and not isinstance(argument, torch.nn.Parameter)

    def identity(argument: Any) -> Hashable:
        if is_data(argument):
            return argument.shape, argument.dtype
        if isinstance(argument, torch.Tensor):
            return argument.data_ptr(), argument._version  # an update in place raises the version
        return repr(argument)

    def call(*arguments: Any) -> list[Any]:
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in arguments):
            raise Error("the kpad backend computes no gradients; call it under torch.no_grad()")
        data, key = [x for x in arguments if is_data(x)], tuple(map(identity, arguments))
        if key not in variants:

            class Bound(torch.nn.Module):  # type: ignore[misc]
                def forward(self, *inputs: Any) -> Any:
                    given = iter(inputs)
                    return graph(*(next(given) if is_data(x) else x for x in arguments))

            # Holding the parameters' storage keeps their addresses from being used again.
            held = [x.detach() for x in arguments if isinstance(x, torch.nn.Parameter)]
            variants[key] = kpad.compile(export_module(Bound().eval(), data)), held
            if len(variants) > _KEPT_VARIANTS:
                variants.popitem(last=False)
        model = variants[key][0]
        feeds = {s.name: x.detach().numpy() for s, x in zip(model.inputs, data, strict=True)}
        return [torch.from_numpy(output) for output in model.run(None, feeds)]

    return call
