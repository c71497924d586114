"""Trains a small classifier on three spirals, with gradients from `kpad.grad`."""

import numpy as np
import onnx

import kpad

MODEL = """
<ir_version: 10, opset_import: ["" : 20]>
classifier (float[N,2] x, int64[N] labels, float[2,64] w1, float[64] b1, float[64,64] w2,
            float[64] b2, float[64,3] w3) => (float loss, float[N,3] logits) {
    z1 = Gemm(x, w1, b1)
    h1 = Relu(z1)
    z2 = Gemm(h1, w2, b2)
    h2 = Relu(z2)
    logits = MatMul(h2, w3)
    loss = SoftmaxCrossEntropyLoss(logits, labels)
}
"""
SHAPES = {"w1": (2, 64), "b1": (64,), "w2": (64, 64), "b2": (64,), "w3": (64, 3)}


def spirals(random, count):
    labels, radius = random.integers(3, size=count), random.uniform(0.1, 1, count)
    angle = 2 * np.pi * labels / 3 + 5 * radius + random.normal(0, 0.1, count)
    points = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    return {"x": points.astype(np.float32), "labels": labels}


def train(steps=600):
    """Returns the accuracy on points that it has not seen."""
    model = kpad.compile(kpad.grad(onnx.parser.parse_model(MODEL), wrt=list(SHAPES)))
    random = np.random.default_rng(0)
    weights = {
        name: random.standard_normal(shape, np.float32) * shape[0] ** -0.5
        for name, shape in SHAPES.items()
    }
    velocity = dict.fromkeys(weights, 0)
    for step in range(steps):
        loss, _, *gradients = model.run(None, spirals(random, 128) | weights)
        for name, gradient in zip(SHAPES, gradients, strict=True):
            velocity[name] = 0.9 * velocity[name] - 0.05 * gradient
            weights[name] += velocity[name]
        if step % 100 == 0:
            print(f"step {step}: loss {loss:.3f}")
    unseen = spirals(random, 1000)
    [logits] = model.run(["logits"], unseen | weights)
    return np.mean(logits.argmax(1) == unseen["labels"])


if __name__ == "__main__":
    print(f"accuracy {train():.1%}")
