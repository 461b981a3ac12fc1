"""Tiny random models that transformers itself builds and saves, and our runtime beside them."""

import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

import repack
from repack.runtime.padding import PaddedBatch
from repack.runtime.runtime import open_runtime
from tests.support.paths import CHECKPOINTS

CPU = torch.device("cpu")
TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 256,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
    "pad_token_id": 1,
    "bos_token_id": 188,
    "eos_token_id": 188,
}


def save_network(folder, model_type, **settings):
    """Returns the model that was saved, in float32."""
    config = transformers.AutoConfig.for_model(model_type, **settings)
    is_multimodal = "text_config" in settings
    auto = "AutoModelForMultimodalLM" if is_multimodal else "AutoModelForCausalLM"
    torch.manual_seed(0)
    network = getattr(transformers, auto).from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for tensor in network.state_dict().values():
            if tensor.ndim == 1 and tensor.is_floating_point():  # norms and biases start all alike
                tensor += 0.1 * torch.randn_like(tensor)
    network.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(CHECKPOINTS / "ct-w4a16-g128-sym" / name, folder / name)
    return network


def take_experts_apart(folder, transposed=False):
    """As quantizers do, to a model that was saved with its stacks as it holds them."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("experts.down_proj")]:
        block = name.removesuffix(".down_proj")
        gate_ups, downs = (tensors.pop(f"{block}.{each}_proj") for each in ("gate_up", "down"))
        gate_ups, downs = (gate_ups.mT, downs.mT) if transposed else (gate_ups, downs)
        gates, ups = gate_ups.chunk(2, dim=1)
        for projection, stack in {"gate": gates, "up": ups, "down": downs}.items():
            for expert, matrix in enumerate(stack):
                tensors[f"{block}.{expert}.{projection}_proj.weight"] = matrix.contiguous().clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def some_ids(rows=2, length=24):
    return torch.randint(2, 180, (rows, length), generator=torch.Generator().manual_seed(1))


def streamed_logits(folder, ids, device=CPU):
    with open_runtime(repack.load(folder), device, "float32") as runtime:
        rows = ids.tolist()
        batch = PaddedBatch([rows[-1][:5], *rows], device)  # the short row must disturb no other
        return torch.stack([runtime.logits(row) for row in runtime.hidden_states(batch)[1:]]).cpu()
