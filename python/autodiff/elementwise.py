"""Gradients of elementwise ops. At a kink they are PyTorch's."""

import math
from collections.abc import Callable

from onnx_ir import Value

from kpad.autodiff.backward import Backward, differentiates, require_first


def _bell(g: Backward, x: Value, rate: float, height: float) -> Value:
    return g.Mul(g.Exp(g.Mul(g.Mul(x, x), -rate)), height)


def _gelu_slope(g: Backward, x: Value, y: Value) -> Value:
    if g.attr("approximate") != "tanh":
        share = g.Mul(g.Add(g.Erf(g.Mul(x, math.sqrt(0.5))), 1.0), 0.5)
        return g.Add(share, g.Mul(x, _bell(g, x, 0.5, 1 / math.sqrt(2 * math.pi))))
    scaled, square = g.Mul(x, math.sqrt(2 / math.pi)), g.Mul(g.Mul(x, x), 0.044715)
    gate = g.Tanh(g.Mul(scaled, g.Add(square, 1.0)))
    rise = g.Mul(g.Sub(1.0, g.Mul(gate, gate)), g.Mul(scaled, g.Add(g.Mul(square, 3.0), 1.0)))
    return g.Mul(g.Add(g.Add(gate, 1.0), rise), 0.5)


def _rectifier(g: Backward, x: Value, above: float, below: Value) -> Value:
    return g.Where(g.Greater(x, 0.0), g.filled(above, x), below)


def _selu_slope(g: Backward, x: Value, y: Value) -> Value:
    alpha, gamma = g.attr("alpha", 1.6732632423543772), g.attr("gamma", 1.0507009873554805)
    return _rectifier(g, x, gamma, g.Add(y, alpha * gamma))


# op -> dy/dx, from x and y
_SLOPES: dict[str, Callable[[Backward, Value, Value], Value]] = {
    "Abs": lambda g, x, y: g.Sign(x),
    "Acos": lambda g, x, y: g.Neg(_SLOPES["Asin"](g, x, y)),
    "Acosh": lambda g, x, y: g.Reciprocal(g.Sinh(y)),
    "Asin": lambda g, x, y: g.Reciprocal(g.Sqrt(g.Mul(g.Sub(1.0, x), g.Add(x, 1.0)))),
    "Asinh": lambda g, x, y: g.Reciprocal(g.Cosh(y)),
    "Atan": lambda g, x, y: g.Reciprocal(g.Add(g.Mul(x, x), 1.0)),
    "Atanh": lambda g, x, y: g.Reciprocal(g.Mul(g.Sub(1.0, x), g.Add(x, 1.0))),
    "Cos": lambda g, x, y: g.Neg(g.Sin(x)),
    "Cosh": lambda g, x, y: g.Sinh(x),
    "Elu": lambda g, x, y: _rectifier(g, x, 1.0, g.Add(y, g.attr("alpha", 1.0))),
    "Erf": lambda g, x, y: _bell(g, x, 1.0, 2 / math.sqrt(math.pi)),
    "Exp": lambda g, x, y: y,
    "Gelu": _gelu_slope,
    "HardSigmoid": lambda g, x, y: g.where(
        g.And(g.Greater(y, 0.0), g.Less(y, 1.0)), g.filled(g.attr("alpha", 0.2), x)
    ),
    "LeakyRelu": lambda g, x, y: _rectifier(g, x, 1.0, g.filled(g.attr("alpha", 0.01), x)),
    "Log": lambda g, x, y: g.Reciprocal(x),
    "Neg": lambda g, x, y: g.filled(-1.0, x),
    "Reciprocal": lambda g, x, y: g.Neg(g.Mul(y, y)),
    "Selu": _selu_slope,
    "Sigmoid": lambda g, x, y: g.Mul(y, g.Sub(1.0, y)),
    "Sin": lambda g, x, y: g.Cos(x),
    "Sinh": lambda g, x, y: g.Cosh(x),
    "Softplus": lambda g, x, y: g.Sigmoid(x),
    "Sqrt": lambda g, x, y: g.Div(0.5, y),
    "Tan": lambda g, x, y: g.Add(g.Mul(y, y), 1.0),
    "Tanh": lambda g, x, y: g.Sub(1.0, g.Mul(y, y)),
}


@differentiates(*_SLOPES)
def _unary(g: Backward, position: int) -> Value:
    return g.Mul(g.dy, _SLOPES[g.op.kind](g, g[0], g.y))


@differentiates("Ceil", "Floor", "Round", "Sign")
@differentiates("Bernoulli", "RandomNormalLike", "RandomUniformLike")
def _step(g: Backward, position: int) -> None:
    return None


@differentiates("Relu")
def _relu(g: Backward, position: int) -> Value:
    return g.where(g.Greater(g.y, 0.0), g.dy)


@differentiates("Clip")
def _clip(g: Backward, position: int) -> Value:
    require_first(position)
    return g.where(g.Equal(g.y, g[0]), g.dy)


@differentiates("Cast")
def _cast(g: Backward, position: int) -> Value:
    return g.CastLike(g.dy, g[0])


@differentiates("Add", "Sub", "Sum")
def _sum(g: Backward, position: int) -> Value:
    total = g.unbroadcast(g.dy, position)
    return g.Neg(total) if g.op.kind == "Sub" and position else total


@differentiates("Mean")
def _mean(g: Backward, position: int) -> Value:
    return g.Div(g.unbroadcast(g.dy, position), len(g.op.facts))


@differentiates("Mul")
def _product(g: Backward, position: int) -> Value:
    return g.unbroadcast(g.Mul(g.dy, g[1 - position]), position)


@differentiates("Div")
def _quotient(g: Backward, position: int) -> Value:
    scaled = g.Div(g.dy, g[1])
    return g.unbroadcast(g.Neg(g.Mul(scaled, g.y)) if position else scaled, position)


@differentiates("Pow")
def _power(g: Backward, position: int) -> Value:
    base, exponent = g[0], g.CastLike(g[1], g[0])
    if position:
        slope = g.where(g.Not(g.Equal(base, 0.0)), g.Mul(g.y, g.Log(base)))
    else:
        slope = g.Mul(exponent, g.Pow(base, g.Sub(exponent, 1.0)))
        slope = g.where(g.Not(g.Equal(exponent, 0.0)), slope)
    return g.CastLike(g.unbroadcast(g.Mul(g.dy, slope), position), g[position])


@differentiates("Max", "Min")
def _extreme(g: Backward, position: int) -> Value:
    """Operands that tie share the gradient."""
    return g.unbroadcast(g.where(g.Equal(g[position], g.y), g.shared(_share_of_a_tie)), position)


def _share_of_a_tie(g: Backward) -> Value:
    hits = [g.CastLike(g.Equal(g[i], g.y), g.y) for i in range(len(g.op.facts))]
    return g.Div(g.dy, g.Sum(*hits))


@differentiates("Where")
def _where(g: Backward, position: int) -> Value:
    return g.unbroadcast(g.where(g[0] if position == 1 else g.Not(g[0]), g.dy), position)
