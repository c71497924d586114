"""Streaming and sampling, with no model."""

import json

import numpy as np
import pytest
from llm.tiny_checkpoints import EOS, write_tokenizer

import kpad
from kpad.llm.checkpoint import Checkpoint
from kpad.llm.sampling import Sampler
from kpad.llm.text import StopTexts, stream_text
from kpad.llm.tokenizer import Tokenizer


@pytest.fixture
def tokenizer(tmp_path):
    write_tokenizer(tmp_path)
    return Tokenizer(Checkpoint(tmp_path))


def test_characters_of_several_tokens_come_whole(tokenizer):
    assert list(stream_text(tokenizer, [*"aé日😀".encode(), EOS, 270, *b"z"])) == [*"aé日😀z"]


def test_any_bytes_stream_as_they_decode(tokenizer):
    random = np.random.default_rng(0)
    for _ in range(200):
        data = bytes(random.choice([*"aé日😀\ufffd".encode(), 0xFF], 12).tolist())
        assert "".join(stream_text(tokenizer, data, [*b"before"])) == data.decode(errors="replace")


@pytest.mark.parametrize(
    ("context", "tokens", "expected"),
    [
        ([], [0, 1, 2, 3], ["one", " two", "é"]),
        ([0], [1], [" two"]),
        ([], [2, 3, 3, 1, 0], ["\ufffd\ufffd\ufffd two", " one"]),
        ([0, *[4, 3, 3] * 4], [2, 3, 1], ["é two"]),  # eight tokens back is inside a character
        ([0, 2, 3], [3, 1], ["\ufffd two"]),
        ([0, 2], [3, 1], ["é two"]),
    ],
)
def test_sentencepiece_spaces_and_byte_fallback(tmp_path, context, tokens, expected):
    pieces = ["▁one", "▁two", "<0xC3>", "<0xA9>", "<0xE6>"]
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    model = {"type": "BPE", "vocab": {piece: n for n, piece in enumerate(pieces)}, "merges": []}
    decoder = {"type": "Sequence", "decoders": decoders}
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps({"version": "1.0", "model": model, "decoder": decoder}))
    assert list(stream_text(Tokenizer(Checkpoint(tmp_path)), tokens, context)) == expected


@pytest.mark.parametrize(
    ("pieces", "shown", "found"),
    [
        (["a E", "N", "D b"], ["a "], True),
        (["a E", "N", "x"], ["a ", "ENx"], False),
        (["a EN"], ["a ", "EN"], False),
        (["E", "END"], ["E"], True),
        (["a\nb END"], ["a"], True),
    ],
)
def test_text_that_may_begin_a_stop_is_held_back(pieces, shown, found):
    stops = StopTexts(["END", "\n"])
    assert (list(stops.cut(pieces)), stops.found) == (shown, found)


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (0, 0.5, [0, 1, 0, 0, 0]),
        (1e-300, 1, [0, 1, 0, 0, 0]),
        (1, 1, [0.15, 0.5, 0, 0.05, 0.3]),
        (0.5, 1, [0.15**2, 0.5**2, 0, 0.05**2, 0.3**2]),
        (1, 0.79, [0, 0.5, 0, 0, 0.3]),
        (1, 0.81, [0.15, 0.5, 0, 0, 0.3]),
        (1, 1e-9, [0, 1, 0, 0, 0]),
    ],
)
def test_samples_follow_their_distribution(temperature, top_p, expected):
    logits = np.array([*np.log([0.15, 0.5]), -np.inf, *np.log([0.05, 0.3])], np.float32) + 100
    sample = Sampler(temperature, top_p, seed=0)
    shares = np.bincount([sample(logits) for _ in range(3000)], minlength=5) / 3000
    np.testing.assert_allclose(shares, np.divide(expected, sum(expected)), atol=0.03)
    assert ((shares == 0) == np.equal(expected, 0)).all()


def test_nan_logits_are_an_error():
    with pytest.raises(kpad.Error, match="logit of nan"):
        Sampler(0, 1, None)(np.array([1, np.nan, 2], np.float32))
