"""The model of stored/gguf.kpad: a tiny Qwen2 from a GGUF file with every quantized type.

That file never changes, so neither may its model here. Run as a script, this module wrote it.
"""

import tempfile
from pathlib import Path

import gguf
import numpy as np
from gguf_blocks import random_tensor
from llm.tiny_checkpoints import CONFIGS, reference_logits, tensor_shapes
from llm.tiny_gguf import BYTE_VOCABULARY, write_gguf

import kpad.llm

PATH = Path(__file__).parent / "stored" / "gguf.kpad"
_CHANGES = {
    "vocab_size": 264,
    "hidden_size": 256,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "tie_word_embeddings": True,
    "sliding_window": None,
}
_METADATA = {
    ".embedding_length": 256,
    ".feed_forward_length": 64,
    ".block_count": 2,
    ".attention.head_count": 2,
    ".attention.head_count_kv": 1,
    ".attention.key_length": 32,
    ".attention.value_length": 32,
    ".context_length": 128,
    ".attention.layer_norm_rms_epsilon": 1e-5,
    ".rope.freq_base": 1e6,
}
# The embeddings, and then each layer's Q, K, V, output, gate, up and down.
_TYPES = """Q6_K
    Q4_K Q4_K Q6_K Q5_0 Q5_K Q5_K IQ4_NL
    Q2_K Q3_K Q8_0 Q4_1 IQ4_XS Q4_0 Q5_1""".split()  # noqa: SIM905


def _tensors():
    """Yields each one's name in transformers, its type, its bytes and its values."""
    random, types = np.random.default_rng(0), iter(_TYPES)
    for key, shape in tensor_shapes(CONFIGS["qwen2"] | _CHANGES).items():
        if shape[1:]:
            kind = next(types)
            yield key, kind, *random_tensor(kind, shape, random, 1.5 * shape[1] ** -0.5)
        else:
            values = random.normal("norm" in key, 0.3, shape).astype(np.float32)
            yield key, "F32", values, values


def expected_logits(tokens):
    """From NumPy, with the weights as the gguf package dequantizes them."""
    weights = {key: values for key, _, _, values in _tensors()}
    return reference_logits("qwen2", tokens, weights, **_CHANGES)


if __name__ == "__main__" and not PATH.exists():
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2)
    suffixes = ".weight", ".bias"
    tensors = {names.get_name(key, suffixes): (kind, data) for key, kind, data, _ in _tensors()}
    with tempfile.TemporaryDirectory() as folder:
        file = write_gguf(Path(folder, "tiny.gguf"), "qwen2", _METADATA | BYTE_VOCABULARY, tensors)
        kpad.llm.load(file, target="x86_64+avx2").save(PATH)
