"""Writes the benchmark models as ONNX into a folder, for bench_models.py.

Needs torch, transformers and onnxscript, but not kpad. The weights come from Hugging Face.
"""

import argparse
import importlib
import shutil
from pathlib import Path
from typing import Any

# Name: the transformers class, the repository and the input.
CHECKPOINTS = {
    "resnet50": ("AutoModelForImageClassification", "microsoft/resnet-50", "pixel_values"),
    "vit": ("AutoModelForImageClassification", "google/vit-base-patch16-224", "pixel_values"),
    "bert": ("AutoModel", "google-bert/bert-base-uncased", "input_ids"),
    "smollm2": ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", "input_ids"),
}
NAMES = ["minilm", *CHECKPOINTS]


def download_minilm(path: Path) -> None:
    hub = importlib.import_module("huggingface_hub")
    shutil.copyfile(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)


def export(name: str, path: Path) -> None:
    torch, transformers = map(importlib.import_module, ["torch", "transformers"])
    class_name, repository, input_name = CHECKPOINTS[name]
    network = getattr(transformers, class_name).from_pretrained(repository, dtype=torch.float32)
    network.config.use_cache = False

    def main_output(module: Any, inputs: Any, outputs: Any) -> Any:
        return outputs[0]

    exported = torch.nn.Sequential(network).eval()
    exported.register_forward_hook(main_output)
    if input_name == "input_ids":
        example = torch.randint(1000, 2000, (1, 128), generator=torch.manual_seed(0))
    else:
        example = torch.zeros(1, 3, 224, 224)
    torch.onnx.export(exported, (example,), path, input_names=[input_name], output_names=["output"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.models:
        path = arguments.folder / f"{name}.onnx"
        if name in CHECKPOINTS:
            export(name, path)
        else:
            download_minilm(path)
        print(f"wrote {path}")


if __name__ == "__main__":
    main()
