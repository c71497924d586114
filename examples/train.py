"""Trains an MLP to read noisy seven-segment digits, with gradients from `kpad.grad`.

A whole step, the optimizer included, is one compiled model. The data is drawn as it is needed.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import kpad

MODEL = """
<ir_version: 10, opset_import: ["" : 20]>
classifier (float[N,784] x, int64[N] labels, float[512,784] w1, float[512] b1, float[512,512] w2,
            float[512] b2, float[10,512] w3, float[10] b3) => (float loss, float[N,10] logits) {
    z1 = Gemm <transB = 1> (x, w1, b1)
    h1 = Relu(z1)
    z2 = Gemm <transB = 1> (h1, w2, b2)
    h2 = Relu(z2)
    logits = Gemm <transB = 1> (h2, w3, b3)
    loss = SoftmaxCrossEntropyLoss(logits, labels)
}
"""
LAYERS = {"1": (512, 784), "2": (512, 512), "3": (10, 512)}
SEGMENTS = {
    "a": np.s_[:3, :],
    "b": np.s_[:11, -3:],
    "c": np.s_[-11:, -3:],
    "d": np.s_[-3:, :],
    "e": np.s_[-11:, :3],
    "f": np.s_[:11, :3],
    "g": np.s_[9:12, :],
}
DIGITS = ["abcdef", "bc", "abdeg", "abcdg", "bcfg", "acdfg", "acdefg", "abc", "abcdefg", "abcdfg"]


def digits(random, count):
    """Images of 28 x 28, each with a digit of 21 x 14 at a random place."""
    labels = random.integers(10, size=count)
    images = 0.3 * random.standard_normal((count, 28, 28), np.float32)
    places = random.integers((8, 15), size=(count, 2))
    for image, label, (top, left) in zip(images, labels, places, strict=True):
        for segment in DIGITS[label]:
            image[top : top + 21, left : left + 14][SEGMENTS[segment]] += 1
    return {"x": images.reshape(count, 784), "labels": labels}


def training_step(model, names, rate, momentum=0.9):
    """A model that gives the loss, and then each weight and its velocity after a step of SGD."""
    step = kpad.grad(model, wrt=names)
    graph, types = step.graph, {value.name: value.type for value in step.graph.input}
    del graph.output[1:]
    for name, number in (("rate", rate), ("momentum", momentum)):
        graph.initializer.append(numpy_helper.from_array(np.array(number, np.float32), name))
    for name in names:
        velocity = f"{name}_velocity"
        for kind, inputs, output in [
            ("Mul", [velocity, "momentum"], f"{name}_kept"),
            ("Add", [f"{name}_kept", f"{name}_grad"], f"{velocity}_next"),
            ("Mul", [f"{velocity}_next", "rate"], f"{name}_change"),
            ("Sub", [name, f"{name}_change"], f"{name}_next"),
        ]:
            graph.node.append(helper.make_node(kind, inputs, [output]))
        graph.input.append(helper.make_value_info(velocity, types[name]))
        for state in (name, velocity):
            graph.output.append(helper.make_value_info(f"{state}_next", types[name]))
    return step


def at_rest(weights):
    """The state that a step takes, in the order in which it gives the next one."""
    state = {}
    for name, weight in weights.items():
        state[name], state[f"{name}_velocity"] = weight, np.zeros_like(weight)
    return state


def train(steps=400):
    """Returns the accuracy on images that it has not seen."""
    model, random, weights = onnx.parser.parse_model(MODEL), np.random.default_rng(0), {}
    for layer, (rows, columns) in LAYERS.items():
        weights[f"w{layer}"] = random.standard_normal((rows, columns), np.float32) * columns**-0.5
        weights[f"b{layer}"] = np.zeros(rows, np.float32)
    step, state = kpad.compile(training_step(model, list(weights), rate=0.03)), at_rest(weights)
    for number in range(steps):
        # A model reads its own outputs in place, so the state is never copied.
        loss, *updated = step.run(None, digits(random, 128) | state)
        state = dict(zip(state, updated, strict=True))
        if number % 50 == 0:
            print(f"step {number}: loss {loss:.3f}")
    unseen = digits(random, 2000)
    [logits] = kpad.compile(model).run(["logits"], unseen | {name: state[name] for name in weights})
    return np.mean(logits.argmax(1) == unseen["labels"])


if __name__ == "__main__":
    print(f"accuracy {train():.1%}")
