"""The models of the files in runtime/stored. Run this file to write a new format's artifacts.

What a release has stored never changes, so neither may its model here.
"""

import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from llm import tiny_checkpoints
from onnx_text import inputs_for, parse
from support import run_exact

import kpad
import kpad.llm
from kpad.migrations.manifests import FORMAT

FOLDER = Path(__file__).parent / "runtime" / "stored"
AVX2, AVX512 = "x86_64+avx2", "x86_64+avx512bf16"


@dataclass(frozen=True)
class Stored:
    text: str
    weights: dict
    precision: str = "f32"
    tolerance: float = 1e-5
    opset: int = 23
    targets: tuple[str, ...] = (AVX2, AVX512)

    def model(self):
        return parse(self.text, self.opset, **self.weights)

    def write(self, path):
        kpad.compile(self.model(), list(self.targets), precision=self.precision).save(path)

    def case(self, size):
        """The inputs of a call, and its first outputs."""
        feeds = inputs_for(model := self.model(), N=size, S=size + 6)
        return feeds, run_exact(model, feeds)


@dataclass(frozen=True)
class StoredLanguageModel:
    """What `kpad.llm.load` keeps in the cache for the tiny Llama, whose embeddings are tied."""

    precision: str
    tolerance: float

    def write(self, path):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["KPAD_CACHE_DIR"] = folder
            checkpoint = tiny_checkpoints.write_checkpoint(Path(folder, "checkpoint"), "llama31")
            kpad.llm.load(checkpoint, target=AVX2, precision=self.precision)
            [artifact] = Path(folder).rglob("*.kpad")
            shutil.copyfile(artifact, path)
            del os.environ["KPAD_CACHE_DIR"]

    def case(self, size):
        """Files from before batches have no input `spans`."""
        tokens = np.arange(size) * 23 % 256
        angles = np.outer(
            range(size), tiny_checkpoints._frequencies(tiny_checkpoints.CONFIGS["llama31"])
        )
        cos, sin = np.cos(angles), np.sin(angles)
        rotations = np.hstack([cos, cos, -sin, sin]).reshape(size, 2, -1).astype(np.float32)
        feeds = {"tokens": tokens, "rotations": rotations, "scored": tokens, "sequence": tokens}
        feeds["spans"] = np.outer(np.arange(size), [0, 1])
        cache_type = np.float32 if self.precision == "f32" else np.float16
        feeds |= {f"cache_{layer}": np.zeros((1, 4, 16, 32), cache_type) for layer in range(2)}
        return feeds, [tiny_checkpoints.reference_logits("llama31", tokens).astype(np.float32)]


def wave(*shape):
    """Weights that do not depend on a random generator's version."""
    steps = np.arange(np.prod(shape), dtype=np.float64)
    return np.sin(steps * steps % 1009).reshape(shape).astype(np.float32)


def codes(dtype, *shape):
    return (wave(*shape) * 127).astype(np.int8).view(dtype)


def layers(precision, tolerance):
    text = "float[N,64] x { h = MatMul(x, up) a = Relu(h) y = MatMul(a, down) }"
    return Stored(text, {"up": wave(64, 96), "down": wave(96, 40)}, precision, tolerance)


def rotated(precision, tolerance):
    """Records of 256, 192 and 64 steps. The last product is a head, and is not rotated."""
    text = """float[N,256] x {
      a = MatMul(x, first) b = MatMul(a, second) c = MatMul(b, third) y = MatMul(c, head) }"""
    shapes = {"first": (256, 192), "second": (192, 64), "third": (64, 32), "head": (32, 8)}
    weights = {name: wave(*shape) for name, shape in shapes.items()}
    return Stored(text, weights, precision, tolerance)


def convolution(channels, side):
    image = f"float[1,{channels},{side},{side}] x"
    text = image + " { c = Conv<pads=[1,1,1,1]>(x, w, b) y = Relu(c) }"
    return Stored(text, {"w": wave(channels, channels, 3, 3), "b": wave(channels)}, tolerance=1e-4)


def block(targets, precision="f32", tolerance=1e-4):
    """Attention, a product with weights and a norm, at static sizes."""
    text = """float[1,2,24,32] q, float[1,2,24,32] k, float[1,2,24,32] v {
      a = Attention<is_causal=1>(q, k, v) p = MatMul(a, w) y = LayerNormalization(p, g) }"""
    return Stored(text, {"w": wave(32, 24), "g": wave(24)}, precision, tolerance, targets=targets)


MODELS = {
    "matmul": Stored(
        "float[N,6] x { p = MatMul(x, w) s = Add(p, b) y = Relu(s) }",
        {
            "w": (np.arange(120, dtype=np.float32) % 7 - 3).reshape(6, 20),
            "b": np.arange(20, dtype=np.float32) - 10,
        },
        tolerance=1e-6,
    ),
    "attention": Stored(
        """float[N,2,S,32] q, float[N,2,S,32] k, float[N,2,S,32] v {
          y = Attention<is_causal=1>(q, k, v) }""",
        {},
    ),
    "convolution": convolution(32, 24),
    "winograd": convolution(48, 16),
    "norm": Stored(
        "float[N,S,40] x { n = LayerNormalization(x, g, b) p = MatMul(n, w) y = Softmax(p) }",
        {"g": wave(40), "b": wave(40)[::-1], "w": wave(40, 24)},
    ),
    "control-flow": Stored(
        """float[N,1,4] x, float[S,4] steps {
          last, all = Scan <num_scan_inputs = 1, body = step (state, row) => (next, kept) {
            next = Add(state, row) kept = Tanh(next) }> (x, steps)
          y = Squeeze(last) }""",
        {},
    ),
    "noise": Stored(
        """float[N,8] x {
          noise = RandomUniformLike(x) whole = Floor(noise) y = Add(x, whole) }""",
        {},
        opset=20,
    ),
    "f16": layers("f16", 2e-3),
    "bf16": layers("bf16", 2e-2),
    "int8": layers("int8", 3e-2),
    "int4": layers("int4", 0.2),
    "rotated-int8": rotated("int8", 4e-2),
    "rotated-int4": rotated("int4", 0.35),
    "nbits": Stored(
        """float[5,64] x => float[5,24] y {
          y = com.microsoft.MatMulNBits<K=64, N=24, bits=4, block_size=32>(x, w, scales, zeros)
        }""",
        {"w": codes("B", 24, 2, 16), "scales": wave(48) + 2, "zeros": codes("B", 24)},
    ),
    "paired": Stored(
        "float[N,256] x { n = LayerNormalization(x, g) y = MatMul(n, w) }",
        {"g": wave(256) + 2, "w": wave(256, 256)},
        targets=(AVX2 + ":zen",),
    ),
    "integers": Stored(
        "uint8[5,40] x { y = MatMulInteger(x, w, zero) }",
        {"w": codes("b", 40, 24), "zero": np.uint8(120)},
    ),
    "other-cpus": block(("aarch64+neon", "aarch64+sve", "riscv64+v")),
    "arm-int8": block(("aarch64+dotprod",), "int8", 5e-2),
    "gpus": block(("cuda", "rocm", "vulkan")),
    "llama": StoredLanguageModel("f32", 1e-4),
    "llama-int4": StoredLanguageModel("int4", 0.5),
}

# What kpad-opt printed in format2-stages-*.mlir.xz began as this model, with its weights inline.
PRINTED = Stored(
    """float[N,2,12,32] q, float[N,2,12,32] k, float[N,2,12,32] v {
      a = Attention<is_causal=1>(q, k, v) h = MatMul(a, up) r = Relu(h) y = MatMul(r, down) }""",
    {"up": wave(32, 32), "down": wave(32, 8)},
)
# The logs version1-*.jsonl have a schedule for each of this model's four kernels that take one.
TUNED = Stored(
    """float[1,2,24,32] q, float[1,2,24,32] k, float[1,2,24,32] v, float[1,8,10,10] x {
      a = Attention<is_causal=1>(q, k, v) h = MatMul(a, up) r = Relu(h) y = MatMul(r, down)
      z = Conv(x, w) }""",
    {"up": wave(32, 64), "down": (wave(64, 48) * 8).round(), "w": wave(16, 8, 3, 3)},
)

if __name__ == "__main__":
    for name, stored in MODELS.items():
        path = FOLDER / f"format{FORMAT}-{name}.kpad"
        if not path.exists():
            stored.write(path)
            print(f"wrote {path}")
