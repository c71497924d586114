"""Every elementwise op at special values, against NumPy in float64 or in exact integers."""

import math

import numpy as np
import pytest
from special_values import assert_all_fit, numpy_type, run_each, special

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

erf = np.vectorize(math.erf)
FIFTH, HUNDREDTH = float(np.float32(0.2)), float(np.float32(0.01))
SELU_ALPHA, SELU_GAMMA = float(np.float32(1.6732632)), float(np.float32(1.050701))


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


EXACT = {
    "Abs(x)": np.abs,
    "Ceil(x)": np.ceil,
    "Floor(x)": np.floor,
    "IsInf(x)": np.isinf,
    "IsNaN(x)": np.isnan,
    "Neg(x)": np.negative,
    "Reciprocal(x)": np.reciprocal,
    "Round(x)": np.rint,
    "Sqrt(x)": np.sqrt,
    "ThresholdedRelu(x)": lambda x: np.where(x > 1, x, 0),
    "Cast <to = 1> (x)": lambda x: x,
    "Cast <to = 10> (x)": lambda x: x,
    "Cast <to = 11> (x)": lambda x: x,
    "Cast <to = 16> (x)": lambda x: x,
    "Cast <to = 9> (x)": lambda x: x != 0,
}
CLOSE = {
    **{
        f"{name.title()}(x)": getattr(np, name)
        for name in [
            "acos",
            "acosh",
            "asin",
            "asinh",
            "atan",
            "atanh",
            "cos",
            "cosh",
            "exp",
            "log",
            "sign",
            "sin",
            "sinh",
            "tan",
        ]
    },
    **{
        f"Pow(x, {power})": lambda x, power=power: np.power(x, np.full_like(x, power))
        for power in (0.0, 0.5, -0.5, 2.0, 3.0, -1.0, -2.0, 17.0, 1.5)
    },
    "Elu(x)": lambda x: np.where(x < 0, np.expm1(x), x),
    "Erf(x)": erf,
    "LeakyRelu(x)": lambda x: np.where(x < 0, x * HUNDREDTH, x),
    "Mish(x)": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "Relu(x)": lambda x: np.maximum(x, 0),
    "Selu(x)": lambda x: np.where(x > 0, x, SELU_ALPHA * np.expm1(x)) * SELU_GAMMA,
    "Sigmoid(x)": sigmoid,
    "Softplus(x)": lambda x: np.logaddexp(0, x),
    "Softsign(x)": lambda x: x / (1 + abs(x)),
    "Swish(x)": lambda x: x * sigmoid(x),
    "Tanh(x)": np.tanh,
}
# These add something to a constant, so they are only as accurate as that constant.
SHIFTED = {
    "Gelu(x)": lambda x: x / 2 * (1 + erf(x / 2**0.5)),
    'Gelu <approximate = "tanh"> (x)': (
        lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))
    ),
    "HardSigmoid(x)": lambda x: np.clip(x * FIFTH + 0.5, 0, 1),
    "HardSwish(x)": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}


@pytest.mark.parametrize("name", ["float", "double", "bfloat16"])
def test_functions_of_one_float(name):
    x = special(name)
    exact, ulps = x.astype("f8"), {"float": 8, "double": 8}.get(name, 1)
    expected = {call: (f(exact),) for call, f in EXACT.items()}
    slack = 1e-36 if name == "bfloat16" else 0  # IREE's exp, which it takes, has no subnormals
    expected |= {call: (f(exact), ulps, slack) for call, f in CLOSE.items()}
    expected |= {call: (f(exact), ulps, 1e-6) for call, f in SHIFTED.items()}
    assert_all_fit(run_each(expected, x=x), expected, x)


@pytest.mark.parametrize("name", ["float", "double"])
def test_sines_at_every_exponent(name):
    limits, random = np.finfo(numpy_type(name)), np.random.default_rng(0)
    exponents = np.arange(-30, limits.maxexp).repeat(20)
    sizes = np.ldexp(random.uniform(-1, 1, exponents.size), exponents)
    closest = 16367173 * 2.0**72  # of all float32, to a multiple of pi/2
    x = np.array([*sizes, *np.arange(99) * np.pi / 2, closest]).astype(limits.dtype)
    functions = {"Sin(x)": math.sin, "Cos(x)": math.cos, "Tan(x)": math.tan}
    expected = {call: (list(map(f, x.tolist())), 4) for call, f in functions.items()}
    assert_all_fit(run_each(expected, x=x), expected, x)


def test_powers_that_are_whole_numbers_are_exact():
    cases = [(n, k) for n in (*range(2, 200), 99991) for k in range(54) if n**k < 2**53]
    x, y = np.array(cases, "f8").T
    exact = [n**k for n, k in cases]
    for result in run_each(["Pow(x, y)", "Pow(whole, y)"], x=x, y=y, whole=x.astype("i8")).values():
        assert result.tolist() == exact


def test_many_inputs_are_rounded_once():
    feeds = {f"x{number}": np.array([1, number], "f2") for number in range(30)}
    feeds["x0"][0] = 2048
    exact = np.array(list(feeds.values()), "f8")
    expected = {
        f"{kind}({', '.join(feeds)})": (getattr(exact, kind.lower())(0),)
        for kind in ("Sum", "Mean", "Max")
    }
    assert_all_fit(run_each(expected, **feeds), expected)


COMPARISONS = {
    "Equal(x, y)": np.equal,
    "Greater(x, y)": np.greater,
    "GreaterOrEqual(x, y)": np.greater_equal,
    "Less(x, y)": np.less,
    "LessOrEqual(x, y)": np.less_equal,
}
ARITHMETIC = {"Add(x, y)": np.add, "Sub(x, y)": np.subtract, "Mul(x, y)": np.multiply}
EXTREMES = {"Max(x, y)": np.maximum, "Min(x, y)": np.minimum}


def pairs(name):
    return (grid.ravel() for grid in np.meshgrid(special(name), special(name)))


@pytest.mark.parametrize("name", ["float", "double", "float16"])
def test_functions_of_two_floats(name):
    x, y = pairs(name)
    a, b = x.astype("f8"), y.astype("f8")
    exact = COMPARISONS | ARITHMETIC | {"Div(x, y)": np.divide, "Mod <fmod = 1> (x, y)": np.fmod}
    expected = {call: (f(a, b),) for call, f in exact.items()}
    expected |= {call: (f(a, b), 0.1) for call, f in EXTREMES.items()}
    expected["Pow(x, y)"] = np.power(a, b), 8 if name == "double" else 1
    expected["PRelu(x, y)"] = (np.where(a < 0, a * b, a),)
    assert_all_fit(run_each(expected, x=x, y=y), expected, x, y)


@pytest.mark.parametrize("name", ["uint8", "int32", "int64"])
def test_integers_wrap_and_never_trap(name):
    x, y = pairs(name)
    bitwise = {f"Bitwise{n.title()}(x, y)": getattr(np, f"bitwise_{n}") for n in ("and", "xor")}
    functions = COMPARISONS | ARITHMETIC | EXTREMES | bitwise
    functions |= {"Mod(x, y)": np.mod, "Mod <fmod = 1> (x, y)": np.fmod}
    functions["Div(x, y)"] = lambda x, y: (x - np.fmod(x, y)) // y
    expected = {call: (f(x, y),) for call, f in functions.items()}
    expected |= {"Abs(x)": (abs(x),), "Sign(x)": (np.sign(x),), "BitwiseNot(x)": (~x,)}
    expected |= {f"Cast <to = {to}> (x)": (x.astype(t),) for to, t in CASTS.items()}
    if name.startswith("u"):
        expected['BitShift <direction = "LEFT"> (x, y)'] = (x << y,)
        expected['BitShift <direction = "RIGHT"> (x, y)'] = (x >> y,)
    else:
        inverse = np.where(abs(x) == 1, x ** (y & 1), 0)
        expected["Pow(x, y)"] = (np.where(y < 0, inverse, x ** np.maximum(y, 0)),)
    assert_all_fit(run_each(expected, x=x, y=y), expected, x, y)


CASTS = {1: "f4", 2: "u1", 5: "i2", 7: "i8", 9: "?", 10: "f2", 11: "f8", 12: "u4"}
