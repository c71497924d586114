"""One engine of bench_llm.py, in a process of its own: a JSON request a line, and a JSON answer.

llama.cpp's side runs in the peer's environment, so each engine imports only what it needs.
"""

import ctypes
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

_GGUF_TYPES = {"BF16": 32, "F16": 1, "Q8_0": 7, "Q4_0": 2}  # llama_ftype

Feed = Callable[[list[int]], Any]  # takes the next tokens, and gives the last one's logits


class Kpad:
    def __init__(self, model: str, precision: Any, threads: int) -> None:
        import kpad.llm

        self.model = kpad.llm.load(model, threads, precision=precision)
        self.weight_bytes = self.model._artifact.size

    def start(self, capacity: int) -> Feed:
        return self.model._decoder(capacity).feed


class LlamaCpp:
    def __init__(self, path: str, threads: int, flash_attention: bool) -> None:
        if threads > 1:
            os.environ.setdefault("OMP_PROC_BIND", "true")  # or its threads often share a core
        import llama_cpp

        self.api = api = llama_cpp
        self._silence = api.llama_log_callback(lambda *message: None)
        api.llama_log_set(self._silence, None)
        api.llama_backend_init()
        self.model = api.llama_model_load_from_file(path.encode(), api.llama_model_default_params())
        self.weight_bytes = os.path.getsize(path)
        self.vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.model))
        self.options = api.llama_context_default_params()
        self.options.n_threads = self.options.n_threads_batch = threads
        self.options.flash_attn_type = int(flash_attention)
        self.context: Any = None

    def start(self, capacity: int) -> Feed:
        api = self.api
        if self.context is None or self.options.n_ctx != capacity:
            if self.context is not None:
                api.llama_free(self.context)
            self.options.n_ctx = self.options.n_batch = capacity
            self.context = api.llama_init_from_model(self.model, self.options)
        api.llama_memory_clear(api.llama_get_memory(self.context), False)
        return self._feed

    def _feed(self, tokens: list[int]) -> Any:
        api, ids = self.api, (ctypes.c_int32 * len(tokens))(*tokens)
        if api.llama_decode(self.context, api.llama_batch_get_one(ids, len(tokens))):
            raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(api.llama_get_logits_ith(self.context, -1), [self.vocabulary])


def time_reply(engine: Kpad | LlamaCpp, prompt: list[int], count: int) -> dict[str, float]:
    """Tokens a second, for the prompt and for `count` greedy tokens after it."""
    feed = engine.start(len(prompt) + count)
    start = time.perf_counter()
    token = int(feed(prompt).argmax())
    middle = time.perf_counter()
    for _ in range(count):
        token = int(feed([token]).argmax())
    end = time.perf_counter()
    status = Path("/proc/self/status").read_text()
    return {
        "prefill": len(prompt) / (middle - start),
        "decode": count / (end - middle),
        "peak_bytes": int(status.partition("VmHWM:")[2].split()[0]) * 1024,
        "weight_bytes": engine.weight_bytes,
    }


def save_logits(engine: Kpad | LlamaCpp, tokens: list[int], prefilled: int, path: str) -> None:
    """From the prompt's last token on, a token at a time, as generation would get them."""
    feed = engine.start(len(tokens))
    pieces = [tokens[:prefilled], *([token] for token in tokens[prefilled:])]
    np.save(path, np.stack([feed(piece).copy() for piece in pieces]))


def write_gguf(folder: str, kinds: list[str], output: str) -> None:
    """The checkpoint's weights as KIND.gguf. It has no tokenizer: the benchmark passes ids."""
    import gguf
    import llama_cpp
    import ml_dtypes  # noqa: F401
    from safetensors.numpy import load_file

    config = json.loads(Path(folder, "config.json").read_bytes())
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        raise SystemExit("the GGUF writer takes LLaMA checkpoints with no rope scaling")
    size = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(whole := f"{output}/F32.gguf", "llama")
    for setting, key in {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "head_count": "num_attention_heads",
        "head_count_kv": "num_key_value_heads",
        "layer_norm_rms_eps": "rms_norm_eps",
        "rope_freq_base": "rope_theta",
        "vocab_size": "vocab_size",
    }.items():
        getattr(writer, f"add_{setting}")(config[key])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for shard in sorted(Path(folder).glob("*.safetensors")):
        for key, weight in load_file(shard).items():
            if key.endswith(("q_proj.weight", "k_proj.weight")):  # its rope pairs are neighbours
                order = np.arange(len(weight)).reshape(-1, 2, size // 2).swapaxes(1, 2)
                weight = weight[order.ravel()]
            writer.add_tensor(names.get_name(key, [".weight"]), weight.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    silence = llama_cpp.llama_log_callback(lambda *message: None)
    llama_cpp.llama_log_set(silence, None)
    for kind in kinds:
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = _GGUF_TYPES[kind]
        target = f"{output}/{kind}.gguf".encode()
        if llama_cpp.llama_model_quantize(whole.encode(), target, ctypes.byref(options)):
            raise SystemExit(f"llama.cpp could not write {kind}")
    os.remove(whole)


def main() -> None:
    kind, *arguments = json.loads(sys.argv[1])
    if kind == "gguf":
        return write_gguf(*arguments)
    engine = {"kpad": Kpad, "llama.cpp": LlamaCpp}[kind](*arguments)
    requests: dict[str, Callable[..., object]] = {"time": time_reply, "logits": save_logits}
    print("null", flush=True)
    for line in sys.stdin:
        request, *arguments = json.loads(line)
        answer = requests[request](engine, *arguments)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
