"""A compiled language model in a file of its own."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from llm import stored_gguf
from llm.tiny_checkpoints import BOS, EOS, reference_logits

import kpad.llm
from kpad.base.signature import Metadata
from kpad.cli.main import main
from kpad.llm.compiled import _VERSION
from kpad.migrations.manifests import FORMAT
from kpad.runtime import artifact as artifacts
from kpad.runtime.artifact import Artifact, write_artifact
from kpad.targets import host_architecture


@pytest.fixture(scope="module")
def saved(folder_of, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "my model.kpad"
    assert main(["compile", str(folder_of("llama31")), "-o", str(path)]) == 0
    return path


def test_it_has_the_logits_the_template_and_the_stops_and_saves_again(saved, model, tmp_path):
    kpad.llm.load(saved).save(tmp_path / "again")
    loaded = kpad.llm.load(tmp_path / "again", precision="f32")
    tokens = loaded.encode("hé")
    np.testing.assert_allclose(
        loaded.logits(tokens), reference_logits("llama31", tokens), atol=1e-3
    )
    assert (tokens, loaded._stop_tokens) == (model.encode("hé"), model._stop_tokens)


def test_it_needs_no_checkpoint_and_no_compiler(saved, model, folder_of):
    script = (
        "import sys, kpad; print(ascii(kpad.llm.load(sys.argv[1]).generate('hi', max_tokens=9)));"
        "assert 'iree.compiler' not in sys.modules"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, saved], text=True)
    assert printed.strip() == ascii(model.generate("hi", max_tokens=9))
    assert bytes(folder_of("llama31")) not in saved.read_bytes()


@pytest.mark.skipif(host_architecture() != "x86_64", reason="it needs AVX2")
@pytest.mark.parametrize("version", range(1, _VERSION + 1))
def test_what_each_version_saved_still_replies(version):
    """`kpad compile --target x86_64+avx2` wrote these from the tiny Llama. They never change."""
    loaded = kpad.llm.load(Path(__file__).parent / "stored" / f"version{version}.kpad")
    tokens = loaded.encode("hi")
    assert tokens == [BOS, *b"[user]hi", EOS, *b"[assistant]"]
    expected = reference_logits("llama31", tokens)
    np.testing.assert_allclose(loaded.logits(tokens), expected, atol=1e-3)
    list(reply := loaded.stream("hi", max_tokens=6))
    expected = reference_logits("llama31", tokens + reply.tokens[:-1])[len(tokens) - 1 :]
    assert reply.tokens == expected.argmax(axis=1).tolist()


@pytest.mark.skipif(host_architecture() != "x86_64", reason="it needs AVX2")
def test_what_was_saved_from_a_gguf_file_keeps_its_logits(monkeypatch):
    """Once its format is old, it is also compiled again, as the files in runtime/stored are."""
    models, stored_format = [kpad.llm.load(stored_gguf.PATH)], Artifact(stored_gguf.PATH).format
    if stored_format < FORMAT or os.environ.get("KPAD_ALL_STORED"):
        monkeypatch.setattr(artifacts, "OLDEST_RUNNABLE_FORMAT", stored_format + 1)
        models.append(kpad.llm.load(stored_gguf.PATH))
    expected = stored_gguf.expected_logits(tokens := [*b"Once upon a time, there was"])
    for loaded in models:
        np.testing.assert_allclose(loaded.logits(tokens), expected, atol=1e-3)
        np.testing.assert_allclose(loaded.logits(tokens[:1]), expected[:1], atol=1e-3)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (None, "not a saved language model"),
        ("[", "malformed"),
        ('{"version": 1}', "malformed"),
        ('{"version": 2}', "a later kpad saved it"),
    ],
)
def test_another_artifact_is_refused(model, tmp_path, stored, message):
    program = model._artifact.program()
    metadata = Metadata(custom_metadata_map={"kpad.language_model": stored} if stored else {})
    signature = replace(program.signature, metadata=metadata)
    write_artifact(replace(program, signature=signature), tmp_path / "other.kpad")
    with pytest.raises(kpad.Error, match=f"other.kpad: .*{message}"):
        kpad.llm.load(tmp_path / "other.kpad")


def test_bad_files_and_options(saved, folder_of, tmp_path, capsys):
    with open(cut := shutil.copy(saved, tmp_path / "cut.kpad"), "r+b") as file:
        file.truncate(1000)
    for arguments, message in [
        (["generate", cut, "--prompt", "a"], "cut.kpad: the artifact is truncated"),
        (["generate", tmp_path / "no.kpad", "--prompt", "a"], "no.kpad: cannot read it"),
        (["chat", saved, "--precision", "int8"], "compiled at f32, not at int8"),
        (["compile", folder_of("llama31"), "--emit", "so"], "--emit is not for a language model"),
    ]:
        assert main(list(map(str, arguments))) == 1
        assert message in capsys.readouterr().err
