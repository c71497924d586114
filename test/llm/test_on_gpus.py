import numpy as np
import pytest
from llm.tiny_checkpoints import reference_logits
from support import needs_device

import kpad.llm

TOKENS = np.random.default_rng(2).integers(0, 272, 200).tolist()


@pytest.mark.parametrize(
    ("target", "name"),
    [
        pytest.param(target, name, marks=needs_device(target))
        for target, name in (("cuda", "llama31"), ("cuda", "qwen2"), ("vulkan", "llama2"))
    ],
)
def test_logits_while_the_cache_grows(folder_of, target, name):
    expected = reference_logits(name, TOKENS)
    decoder = kpad.llm.load(folder_of(name), target=target)._decoder(capacity=2)
    for end in (1, 2, 5, 6, 22, 199, 200):
        logits = decoder.feed(TOKENS[decoder.length : end])
        np.testing.assert_allclose(logits, expected[end - 1], atol=1e-3)
