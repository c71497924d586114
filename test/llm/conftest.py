import functools
import json

import pytest
from llm.tiny_checkpoints import write_checkpoint, write_tokenizer

import kpad.llm


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """The same folder for a name each time, so that each checkpoint is compiled once."""

    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp("checkpoints") / f"my {name}"
        return write_checkpoint(folder, name, shards=3 if name == "qwen2" else 1)

    return write


@pytest.fixture(scope="session")
def model(folder_of):
    return kpad.llm.load(folder_of("llama31"))


@pytest.fixture
def load_with(folder_of):
    """Loads the compiled LLaMA with other tokenizer or generation files."""
    folder, added = folder_of("llama31"), []

    def load(files):
        for name, content in files.items():
            added.append(folder / name)
            added[-1].write_text(content if isinstance(content, str) else json.dumps(content))
        return kpad.llm.load(folder)

    yield load
    for path in added:
        path.unlink(missing_ok=True)
    write_tokenizer(folder)
