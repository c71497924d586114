"""int4 weights that are rounded by the activations that meet them."""

import json

import numpy as np
import pytest
from llm.tiny_checkpoints import CONFIGS, random_weights, reference_logits, write_checkpoint
from safetensors.numpy import save_file

import kpad.llm
from kpad.cli.main import main
from kpad.encodings.formats import INT4
from kpad.encodings.formats.rotated import rotated_for
from kpad.llm.chat import find_template
from kpad.llm.checkpoint import Checkpoint
from kpad.llm.config import read_config
from kpad.llm.rounding import feedback
from kpad.llm.rounding.passages import sample_passages
from kpad.llm.rounding.workers import start_workers
from kpad.llm.tokenizer import Tokenizer

TEXT = b"Nobody had told the gardener that the gate would be locked, so he waited in the rain."


def rounded(matrix, rows, threads=1):
    stored = rotated_for(INT4, matrix.shape[1])
    with start_workers(threads) as workers, np.errstate(all="ignore"):
        return stored.decode(feedback.round_matrix(matrix, rows, stored, workers))


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def passages_of(folder, file=None):
    checkpoint = Checkpoint(folder)
    config, tokenizer = read_config(checkpoint.settings("config.json")), Tokenizer(checkpoint)
    return sample_passages(config, tokenizer, find_template(checkpoint, tokenizer), file)


@pytest.mark.parametrize("k", [384, 1280])
def test_products_with_unseen_rows_are_closer_than_with_plain_rounding(k):
    matrix, rows = normal(0, 50, k), normal(1, 3000, 24) @ normal(2, 24, k) + normal(3, 3000, k)
    seen, unseen = np.split(rows, 2)
    ours, plain = rounded(matrix, seen), INT4.decode(INT4.encode(matrix))
    errors = [np.mean((unseen @ (each - matrix).T) ** 2) for each in (ours, plain)]
    assert errors[0] < 0.25 * errors[1]


@pytest.mark.parametrize(
    "rows", [np.zeros((0, 64)), np.zeros((9, 64)), np.ones((1, 64)), np.full((9, 64), np.inf)]
)
def test_useless_rows_cost_little(rows):
    matrix = normal(0, 40, 64) * np.logspace(-3, 5, 40, dtype=np.float32)[:, None]
    matrix[0] = 0
    errors = rounded(matrix, rows.astype(np.float32)) - matrix
    assert not errors[0].any()
    assert np.std(errors[1:] / abs(matrix[1:]).mean(axis=1, keepdims=True)) < 0.125


def test_a_huge_activation_does_not_spoil_the_other_steps():
    matrix, rows = normal(0, 40, 256), normal(1, 900, 256)
    rows[:, 5] *= 1e9
    errors = rounded(matrix, rows) - matrix
    assert np.std(errors) < 0.12 and np.std(errors[:, 5]) < 0.02


def test_the_number_of_threads_changes_nothing():
    matrix, rows = normal(0, 70, 1280), normal(1, 500, 1280)
    np.testing.assert_array_equal(rounded(matrix, rows, 1), rounded(matrix, rows, 3))


def test_a_model_is_closer_than_with_plain_rounding(folder_of, tmp_path):
    def error(model):
        return np.std(model.logits(list(TEXT)) - reference_logits("llama31", list(TEXT)))

    folder, plain = folder_of("llama31"), tmp_path / "plain.kpad"
    arguments = ["compile", str(folder), "--precision", "int4", "--no-calibration"]
    assert main([*arguments, "--calibrate", "text.txt"]) == 1
    assert main([*arguments, "-o", str(plain)]) == 0
    uncalibrated = error(kpad.llm.load(folder, precision="int4", calibrate=False))
    assert error(kpad.llm.load(plain)) == uncalibrated
    assert error(kpad.llm.load(folder, precision="int4")) < 0.9 * uncalibrated


def test_the_users_text_counts_and_is_part_of_the_key(folder_of, tmp_path):
    """This model's attention has a k that is not whole groups, and all its products have biases."""
    folder, file, steps = folder_of("llama2"), tmp_path / "my text.txt", []
    file.write_text("0123456789 " * 300)
    arguments = ["compile", folder, "--precision", "int4", "--calibrate", file]
    assert main([*map(str, arguments), "-o", str(tmp_path / "saved.kpad")]) == 0

    def progress(step):
        steps.append(step)
        raise InterruptedError

    model = kpad.llm.load(folder, precision="int4", calibrate=file, progress=progress)
    expected = reference_logits("llama2", list(TEXT))
    assert np.std(model.logits(list(TEXT)) - expected) < 0.3 * np.std(expected)
    assert main(["chat", str(tmp_path / "saved.kpad"), "--calibrate", str(file)]) == 1
    file.write_text("9876543210 " * 300)
    for calibrate in (file, True):
        with pytest.raises(InterruptedError):
            kpad.llm.load(folder, precision="int4", calibrate=calibrate, progress=progress)
    assert steps == ["loading the compiler"] * 2


def test_a_long_file_is_sampled_throughout(folder_of, tmp_path):
    (file := tmp_path / "long.txt").write_text("a" * 480_000 + "b" * 480_000)
    own, passages = passages_of(folder_of("llama31")), passages_of(folder_of("llama31"), file)
    assert passages[: len(own)] == own
    added = [bytes(each[1:]) for each in passages[len(own) :]]
    assert added == [b"a" * 511] * 16 + [b"b" * 511] * 16


@pytest.mark.parametrize(
    ("template", "start"), [("{{ strftime_now('%Y') }}", b"2025"), ("{{ 1 / 0 }}", b"Write")]
)
def test_passages_fit_the_model_and_depend_on_no_clock(tmp_path, template, start):
    write_checkpoint(tmp_path, "llama31")
    (tmp_path / "chat_template.jinja").write_text(template)
    small = {"vocab_size": 128, "max_position_embeddings": 40}
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["llama31"] | small))
    passages = passages_of(tmp_path)
    assert bytes(passages[0]).startswith(start)
    assert max(map(max, passages)) < 128 and max(map(len, passages)) == 40


@pytest.mark.parametrize(
    ("content", "precision", "message"),
    [
        (None, "int4", "text.txt: cannot read it"),
        (b" \n", "int4", "text.txt: it has no text"),
        (b"\xff\xfe", "int4", "text.txt: it is not UTF-8"),
        (b"fine", "int8", "calibrated at int4, not at int8"),
    ],
)
def test_bad_calibration(folder_of, tmp_path, capsys, content, precision, message):
    file = tmp_path / "text.txt"
    if content is not None:
        file.write_bytes(content)
    arguments = [folder_of("llama31"), "--precision", precision, "--calibrate", file]
    assert main(["generate", *map(str, arguments), "--prompt", "a"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda w: w * np.nan, "up_proj.weight: a weight is NaN"), (lambda w: w[:5], "has shape")],
)
def test_bad_weights_are_named(tmp_path, change, message):
    weights, key = random_weights("qwen2"), "model.layers.0.mlp.up_proj.weight"
    write_checkpoint(tmp_path, "qwen2")
    save_file(weights | {key: change(weights[key])}, tmp_path / "model.safetensors")
    with pytest.raises(kpad.Error, match=message):
        kpad.llm.load(tmp_path, precision="int4")
