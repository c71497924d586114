"""`kpad generate`."""

import io
import re
import subprocess
import sys

from kpad.cli.main import main


def test_it_prints_the_reply_and_then_its_speed(folder_of, model, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("hé"))
    options = "--prompt - --system brief --max-tokens 9 --temperature 2 --top-p 0.9 --seed 5"
    assert main(["generate", str(folder_of("llama31")), *options.split()]) == 0
    messages = [{"role": "system", "content": "brief"}, {"role": "user", "content": "hé"}]
    printed = capsys.readouterr()
    reply = model.generate(messages, max_tokens=9, temperature=2, top_p=0.9, seed=5)
    assert printed.out == reply + "\n"
    speeds = r"prompt: 36 tokens, [\d.]+ tokens/s; reply: 9 tokens, [\d.]+ tokens/s; cut off .*\n"
    assert re.fullmatch(speeds, printed.err)


def test_a_prompt_past_the_context_is_one_line_of_error(folder_of, model, capsys):
    assert main(["generate", str(folder_of("llama31")), "--raw", "--prompt", "x" * 1400]) == 1
    printed = capsys.readouterr()
    assert not printed.out
    assert re.fullmatch("kpad: error: .* 1401 tokens, and its context of 1400 .*\n", printed.err)


def test_a_compiled_checkpoint_needs_no_compiler(folder_of, model):
    script = (
        "import sys, kpad; kpad.llm.load(sys.argv[1]).generate('hi', max_tokens=1);"
        "print({'iree.compiler', 'onnx', 'torch', 'huggingface_hub'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, folder_of("llama31")])
    assert printed.strip() == b"set()"
