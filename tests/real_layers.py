"""Weights and inputs of a few layers of a real model.

They are kept in `.cache/`. For a machine without a network, run `python -m tests.real_layers` elsewhere and copy that.
"""

import safetensors.torch
import torch
import transformers

from tests.support import ROOT, yardstick_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = ["0.self_attn.q_proj", "11.mlp.gate_proj", "11.mlp.up_proj", "11.mlp.down_proj", "29.self_attn.o_proj"]
_FILE = ROOT / ".cache" / "real_layers.safetensors"


def load():
    """Each layer's input and weight, in bf16."""
    if not _FILE.exists():
        _FILE.parent.mkdir(exist_ok=True)
        safetensors.torch.save_file(_capture(), _FILE)
    tensors = safetensors.torch.load_file(_FILE)
    return {name: (tensors[f"{name}.input"], tensors[f"{name}.weight"]) for name in LAYERS}


def _capture():
    text = yardstick_text().read_text()[:4000]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text)["input_ids"]
    tensors = {}
    for name in LAYERS:
        layer = model.model.layers.get_submodule(name)
        tensors[f"{name}.weight"] = layer.weight.detach().bfloat16()
        layer.register_forward_pre_hook(
            lambda _, args, name=name: tensors.update({f"{name}.input": args[0][0].bfloat16()})
        )
    with torch.no_grad():
        model(torch.tensor([ids[:300]]))
    return tensors


if __name__ == "__main__":
    load()
