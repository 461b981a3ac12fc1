"""Builds models in real vLLM, on the meta device, and reports where each tensor goes.

    observer.py CAPABILITY < requests.jsonl > answers.jsonl

It runs under vLLM's Python. A request has a `config`, a `tp` and `tensors`, a map of names to
shapes. Each tensor is loaded by itself, so that one that vLLM refuses hides no other.
"""

import json
import multiprocessing
import os
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

from repack.engines.oracle import vllm_host
from repack.engines.oracle.child import describe_error
from repack.engines.oracle.tensors import Redirect

# Under this config vLLM asks how to quantize each layer that it could, and is told not to.
_FP8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
QUANTIZATION = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _FP8}},
}
ASKED = {}
"""For each layer: the modules that the config was to judge it by."""

RENAMINGS = []
WARM_UP = {
    "config": {
        "model_type": "mixtral",
        "architectures": ["MixtralForCausalLM"],
        "num_hidden_layers": 1,
    },
    "tp": 1,
    "tensors": None,
}
"""Building one model imports what all the others need."""


def watch_quantization():
    from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
    from vllm.model_executor.layers.quantization import get_quantization_config

    def note(config, layer, prefix):
        ASKED[layer] = config.packed_modules_mapping.get(prefix.rpartition(".")[2], ())
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    def note_renaming(_, mapper):
        RENAMINGS.append(partial(rename, hf_to_vllm_mapper=mapper))

    method = get_quantization_config("compressed-tensors")
    method.get_quant_method = note
    rename, method.apply_vllm_mapper = method.apply_vllm_mapper, note_renaming


def as_ignored(module):
    """What vLLM makes of this name in an ignore list: another name, or none."""
    config = SimpleNamespace(ignore=[module], target_scheme_map={}, kv_cache_scheme=None)
    for rename in RENAMINGS:
        rename(config)
    return config.ignore


def zeros_off_meta():
    """Some constructors read a parameter's first value, which a meta tensor does not have."""
    import torch

    class Zeros(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, arguments=(), keywords=None):
            if (
                getattr(function, "__name__", "") in ("cpu", "item", "tolist")
                and arguments[0].is_meta
            ):
                arguments = (torch.zeros_like(arguments[0], device="cpu"),)
            return function(*arguments, **(keywords or {}))

    return Zeros()


def build(folder, tp):
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    from repack.engines.oracle.vllm_steps import configure, construct

    flags = {"dtype": "auto", "quantization": None, "expert_parallel": False}
    config = configure({"path": folder, "tp": tp} | flags)
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        Redirect("meta"),
        zeros_off_meta(),
    ):
        return construct(config, 0, torch.device("meta")), config


def describe_layer(layer):
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    facts = {"prefix": getattr(layer, "prefix", None), "quantizes": layer in ASKED}
    facts["members"] = ASKED.get(layer, ())
    if isinstance(layer, RoutedExperts):
        return facts | {"split": "experts"}
    if isinstance(layer, VocabParallelEmbedding):
        return facts | {"split": "vocabulary"}
    if not isinstance(layer, LinearBase):
        return facts
    facts["inputs"] = getattr(layer, "input_size_per_partition", layer.input_size)
    facts["outputs"] = list(getattr(layer, "output_partition_sizes", None) or [layer.output_size])
    if isinstance(layer, QKVParallelLinear):
        facts["heads"] = [layer.total_num_heads, layer.total_num_kv_heads]
    return facts


def _byte_offset(tensor):
    return tensor.storage_offset() * tensor.element_size()


def load_each(model, tensors):
    """For each tensor, an error, or the parameters that it goes to with its first row there."""
    import torch

    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    sharers, writes = defaultdict(dict), []
    for name, tensor in reversed(named):
        sharers[tensor.untyped_storage()._cdata][_byte_offset(tensor)] = name

    def locate(target):
        """Some parameters are views of one tensor."""
        names = sharers[target.untyped_storage()._cdata]
        start = max((each for each in names if each <= _byte_offset(target)), default=0)
        row_bytes = max(target.stride(0) if target.dim() else 1, 1) * target.element_size()
        return [names.get(start), (_byte_offset(target) - start) // row_bytes]

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, arguments=(), keywords=None):
            if getattr(function, "__name__", "") in ("copy_", "fill_", "__setitem__"):
                target = arguments[0]
                if function.__name__ == "__setitem__":
                    target = target[arguments[1]]
                writes.append(locate(target))
                try:
                    return function(*arguments, **(keywords or {}))
                except RuntimeError:  # a tensor that does not fit is refused, whatever came before
                    writes.clear()
                    raise
            return function(*arguments, **(keywords or {}))

    outcomes = {}
    for name, shape in tensors.items():
        writes.clear()
        tensor = torch.empty(shape, dtype=torch.bfloat16, device="meta")
        tensor = torch.ones_like(tensor, device="cpu") if tensor.numel() <= 2 else tensor
        try:
            with Redirect("meta"), zeros_off_meta(), Watch():
                reported = model.load_weights(iter([(name, tensor)]))
            found = [write for write in writes if write[0]]
            outcomes[name] = found or [[each, 0] for each in reported or () if each in dict(named)]
        except Exception as error:
            text = describe_error(error, "MODEL")["error"][:200]
            outcomes[name] = [write for write in writes if write[0]] or text
    return outcomes


def answer(request):
    from vllm.config import set_current_vllm_config

    from repack.engines.oracle.vllm_steps import NEEDS_NO_TENSOR

    ASKED.clear()
    RENAMINGS.clear()
    labels = {"quantization_config": QUANTIZATION}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(labels | request["config"]))
        try:
            model, config = build(folder, request["tp"])
        except Exception as error:
            found = describe_error(error, folder)
            is_ours = found["fell_short"] or isinstance(error, ImportError)
            return {"error": found["error"][:600], "is_ours": is_ours}
    if not request["tensors"]:
        return {"weights": sum(parameter.numel() for parameter in model.parameters())}
    with set_current_vllm_config(config):
        outcomes = load_each(model, request["tensors"])
    owners = {name.rpartition(".")[0] for name, _ in model.named_parameters(remove_duplicate=False)}
    modules = dict(model.named_modules(remove_duplicate=False))
    return {
        "outcomes": outcomes,
        "layers": {name: describe_layer(modules[name]) for name in sorted(owners)},
        "as_ignored": {name: as_ignored(name.removesuffix(".weight")) for name in outcomes},
        "parameters": [n for n, _ in model.named_parameters() if not NEEDS_NO_TENSOR.search(n)],
        "is_native": not any(
            ".models.transformers" in type(m).__module__ for m in modules.values()
        ),
        "has_own_config": type(config.model_config.hf_config).__module__.startswith("vllm."),
    }


def main():
    answers = os.fdopen(os.dup(1), "w")
    vllm_host.pretend(f"sm_{sys.argv[1]}", int(sys.argv[1]), has_toolkit=False)
    watch_quantization()
    answer(WARM_UP)
    # Some classes leave settings behind that change how later ones are built.
    requests = map(json.loads, sys.stdin)
    for _, alike in groupby(requests, key=lambda request: request["config"]["model_type"]):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            for request in alike:
                print(json.dumps(child.submit(answer, request).result()), file=answers, flush=True)


if __name__ == "__main__":
    main()
