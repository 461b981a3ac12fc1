"""Which settings can grow by zeros, proved on transformers' own classes in float64."""

import copy
import re

import torch
from msgspec.structs import replace

from repack.model.architecture import Architecture
from repack.model.axes import Heads
from repack.model.axis_map import remap_tensor
from repack.model.inventory import Inventory
from repack.model.names import StoredNames
from repack.model.resize import side_maps, with_heads
from repack.model.settings import keys_of, with_settings

TOKENS = 9
TOLERANCE = 1e-5
"""Norms and routers compute in float32, whatever the model's dtype."""

DELTA_HEADS = ("linear_num_key_heads", "linear_num_value_heads")
WIDTH = re.compile(r"intermediate_size(_mlp)?$|ffn_(hidden_size|dim)$|ff_dim$|n_inner$|mlp_dim$")
_SMALL = {
    "hidden_size": 96,
    "vocab_size": 128,
    "pad_token_id": 0,
    "vocab_size_per_layer_input": 128,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
}


def find_padding(engine, entry, samples):
    """The settings whose proof holds, and that vLLM reads under the same name."""
    proved = _proved(entry, samples)
    return {k: v for k, v in proved.items() if v.endswith("heads") or _is_read(engine, samples, k)}


def _is_read(engine, samples, key):
    """Its vendor's own keys stay as they were, as they do in a config that `fix` writes."""
    for sample in (sample for sample in samples if sample.settings.get(key)):
        config = sample.as_saved()
        wider = with_settings(sample.settings.reading(config), {key: 2 * sample.settings.get(key)})
        before, after = (engine.ask(each).get("weights") for each in (config, wider))
        if before and after and after > before:
            return True
    return False


def _proved(entry, samples):
    """A setting is listed only if its proof holds in every sample that has a tensor along it."""
    keys = {
        key for s in samples for n in s.present for f in s.tensors[n].shape for key in keys_of(f)
    }
    widths = sorted(filter(WIDTH.search, keys))
    padding = {}
    for key in widths:
        for kind in ("width", "interleaved"):
            trial = replace(entry, padding={key: kind})
            if _all_hold(_width_holds, trial, _first_with_each_tensor(samples, key), key, widths):
                padding[key] = kind
                break
    key = samples[0].settings.canonical_key(samples[0].text_key("num_attention_heads"))
    trial = replace(entry, padding={key: "heads"})
    if key in keys and _all_hold(
        _heads_hold, trial, _first_with_each_tensor(samples, key), key, widths
    ):
        padding[key] = "heads"
    pair = [samples[0].text_key(each) for each in DELTA_HEADS]
    trial = replace(entry, padding=dict.fromkeys(pair, "delta heads"))
    chosen = _first_with_each_tensor(samples, pair[0])
    if keys.issuperset(pair) and _all_hold(_delta_heads_hold, trial, chosen, pair, widths):
        padding |= trial.padding
    return padding


def _first_with_each_tensor(samples, key):
    seen, chosen = set(), []
    for sample in samples:
        blocks = {
            _parent(sample.tensors[n].name)
            for n in sample.present
            if key in _keys(sample.tensors[n])
        }
        inside = {n for n in sample.present if sample.tensors[n].name.startswith(tuple(blocks))}
        if inside - seen:
            seen |= inside
            chosen.append(sample)
    return chosen


def _keys(tensor):
    return {key for formula in tensor.shape for key in keys_of(formula)}


def _parent(name):
    return re.sub(r"\.(experts\.)?\w+?(\.weight|\.bias|(?<=_proj)|(?<=_bias))$", "", name)


def _all_hold(proof, entry, samples, key, widths):
    try:
        with torch.no_grad():
            return bool(samples) and all(proof(entry, sample, key, widths) for sample in samples)
    except Exception:  # the class does not take these sizes, or does not run on a CPU
        return False


def _width_holds(entry, sample, key, widths):
    """Each block that the width shapes is run by itself, as a tower's inputs are not tokens."""
    small = sample.changing({each: 24 for each in widths if sample.settings.get(each)} | {key: 40})
    before, after, pad = _pair(entry, small, {key: 56})
    blocks = {
        _parent(tensor.name): rounds[0]
        for tensor, rounds in zip(small.tensors, small.rounds, strict=True)
        if rounds and key in _keys(tensor)
    }
    for pattern, indices in blocks.items():
        name = pattern.format(**dict(zip("ijk", indices, strict=False)))
        narrow, wide = (_materialized(model.get_submodule(name)) for model in (before, after))
        wide.load_state_dict({k: pad(f"{name}.{k}", v) for k, v in narrow.state_dict().items()})
        hidden = sample.settings.get(sample.text_key("hidden_size"))
        if not _agree(_run_block(narrow, hidden), _run_block(wide, hidden)):
            return False
    return True


def _run_block(block, hidden):
    torch.manual_seed(1)
    if not hasattr(block, "experts"):
        first = next(each for each in block.modules() if isinstance(each, torch.nn.Linear))
        return block(torch.randn(1, TOKENS, first.in_features).double())
    states = torch.randn(1, TOKENS, hidden).double()
    if hasattr(block, "self_attn"):  # a whole layer, which does its own routing
        chosen, shares = torch.randint(0, 2, (TOKENS, 1)), torch.rand(TOKENS, 1).double()
        return block.experts(states[0], chosen, shares)
    is_hashed = getattr(block, "is_hash", False)
    return block(states, input_ids=torch.arange(TOKENS)[None]) if is_hashed else block(states)


def _heads_hold(entry, sample, key, widths):
    kv_key = sample.settings.text_key("num_key_value_heads")
    is_grouped = any(kv_key in _keys(tensor) for tensor in sample.tensors)
    small = _shrunk(sample, widths).changing({key: 6, kv_key: 2 if is_grouped else 6})
    source = Architecture(Inventory(entry, small.settings))
    options = [Heads(8, 2), Heads(8, 4)] if is_grouped else [Heads(8, 8)]
    return all(_decoders_agree(entry, small, with_heads(source, heads)) for heads in options)


def _delta_heads_hold(entry, sample, keys, widths):
    small = _shrunk(sample, widths).changing(dict(zip(keys, (3, 6), strict=True)))
    return _decoders_agree(entry, small, dict(zip(keys, (4, 8), strict=True)))


def _shrunk(sample, widths):
    sizes = {sample.text_key(key): size for key, size in _SMALL.items()} | dict.fromkeys(widths, 24)
    return sample.changing({key: size for key, size in sizes.items() if sample.settings.get(key)})


def _decoders_agree(entry, sample, sizes):
    before, after, pad = _pair(entry, sample, sizes)
    name = next(n for n, module in before.named_modules() if module is before.get_decoder())
    narrow, wide = (_materialized(model.get_submodule(name)) for model in (before, after))
    prefix = f"{name}." if name else ""
    wide.load_state_dict({k: pad(prefix + k, v) for k, v in narrow.state_dict().items()})
    tokens = torch.randint(1, 100, (1, TOKENS))
    return _agree(*(model(input_ids=tokens, use_cache=False)[0] for model in (narrow, wide)))


def _pair(entry, sample, sizes):
    """The model on the meta device, the same with other sizes, and what pads a tensor for it."""
    stored = {*sample.model.state_dict()}
    stored |= {name.removesuffix(".weight") for name in stored}
    inventory = Inventory(_as_in_memory(entry), sample.settings, StoredNames(stored))
    inventory.take_stock()
    architecture = Architecture(inventory)
    frozen = frozenset(sizes.items())

    def pad(name, values):
        module = name.removesuffix(".weight")
        slot = (
            inventory.vectors.get(name)
            or inventory.matrices.get(module)
            or inventory.matrices[f"{module}.0"]
        )
        if not (sides := side_maps(architecture, frozen, slot)):
            return values
        sides = sides[::-1] if slot.blueprint.spec.kind == "Conv1D" else sides
        if values.dim() > len(sides):
            return torch.stack(
                [torch.from_numpy(remap_tensor(each.numpy(), sides)) for each in values]
            )
        return torch.from_numpy(remap_tensor(values.numpy(), sides))

    return sample.model, sample.changing(sizes).model, pad


def _as_in_memory(entry):
    """The entry without vLLM's view, by which a name in memory may be one to correct."""
    groups = [
        replace(
            group,
            forms=tuple(
                tuple(replace(spec, fate="loaded") for spec in form) for form in group.forms
            ),
        )
        for group in entry.groups
    ]
    return replace(entry, groups=groups)


def _materialized(module):
    module = copy.deepcopy(module).to_empty(device="cpu").double().eval()
    torch.manual_seed(0)
    saved = module.state_dict()
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        if not tensor.is_floating_point():
            tensor.zero_()
        elif name in saved and tensor.dim() > 1:
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
        else:
            tensor.copy_(torch.linspace(0.5, 1, tensor.numel()).reshape(tensor.shape))
    for each in module.modules():
        if hasattr(getattr(each, "config", None), "_experts_implementation"):
            each.config._experts_implementation = "eager"
    return module


def _agree(first, second):
    first, second = (each[0] if isinstance(each, tuple) else each for each in (first, second))
    return bool(first.any()) and bool((first - second).norm() <= TOLERANCE * first.norm())
