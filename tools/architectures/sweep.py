"""Has transformers save every language model small, and holds `check` to real vLLM on each.

    python -m tools.architectures.sweep VLLM_PYTHON [--seed N] [MODEL_TYPE ...]

Each is saved as floats, and as compressed-tensors quantizes it. What vLLM refuses at TP 4 goes
through `fix`, and back to vLLM. The exit status is 1 if a pass, an error or a fix is false, or if
under nine in ten of the types that vLLM loads get a verdict.
"""

import argparse
import copy
import io
import json
import random
import shutil
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from contextlib import redirect_stderr
from itertools import product
from pathlib import Path

import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from loguru import logger

import repack
from repack.engines.chips import CHIPS
from repack.engines.installed import AFTER_LOADING
from repack.engines.oracle.client import Oracle, Request
from repack.engines.releases import VLLM
from tools.architectures.samples import model_classes
from tools.architectures.vendors import REAL_SETTINGS, vendor_keys

TP_SIZES = (1, 2, 4)
SCHEMES = ("FP8_DYNAMIC", "FP8_BLOCK", "W4A16", "W8A8", "NVFP4A16")
SPARED = ([], [], ["re:.*self_attn.*"], ["re:.*layers.0.mlp.*"], ["re:.*layers.1.*"])
"""What else a recipe leaves as floats. The saved config names each such module."""

MOST_PARAMETERS = 40_000_000
LEAST_COVERAGE = 0.9
ABOUT_SIDE_FILES = ("tokenizer-missing", "processor-missing")


def small_sizes(rng):
    """Values for whichever of these settings a class has. Some do not suit TP 4."""
    heads, kv_heads = rng.choice([(4, 2), (4, 4), (8, 2), (6, 2), (6, 6), (4, 1)])
    width = rng.choice([256, 512, 384, 322])
    return {
        **dict.fromkeys(("hidden_size", "word_embed_proj_dim"), 64 * heads),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 64,
        **dict.fromkeys(("intermediate_size", "ffn_dim", "intermediate_size_mlp"), width),
        **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 256),
        **dict.fromkeys(("moe_shared_expert_intermediate_size", "shared_intermediate_size"), 256),
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
        **dict.fromkeys(("num_experts_per_tok", "num_experts_per_token", "moe_k"), 2),
        **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
        **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 512),
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 1),
        "num_hidden_layers": 4,
        "moe_num_experts": 4,
        "q_lora_rank": 128,
        "o_lora_rank": 128,
    }


def tower_sizes(text):
    """Two layers, as LLaVA does without the last. What feeds the text model has its width."""
    return {
        **dict.fromkeys(("num_hidden_layers", "depth", "encoder_layers", "num_layers"), 2),
        **dict.fromkeys(("hidden_size", "embed_dim", "d_model", "hidden_dim"), 256),
        **dict.fromkeys(("num_attention_heads", "num_heads", "encoder_attention_heads"), 4),
        **dict.fromkeys(("intermediate_size", "encoder_ffn_dim"), 512),
        **dict.fromkeys(("out_hidden_size", "text_hidden_size"), text["hidden_size"]),
        "num_key_value_heads": 4,
        "head_dim": 64,
    }


def shrink(config_class, sizes):
    """The settings that make a class small, in its sub-configs too."""
    default = config_class(**REAL_SETTINGS.get(config_class.model_type, {}))
    stated = default.to_dict()
    names = {config_class.attribute_map.get(key, key): value for key, value in sizes.items()}
    small = {k: v for k, v in names.items() if k in stated and not isinstance(stated[k], list)}
    if "kv_lora_rank" in stated:
        small = {k: v for k, v in small.items() if k != "head_dim"}
        small["num_key_value_heads"] = sizes["num_attention_heads"]
    for key in config_class.sub_configs or ():
        if inner := getattr(default, key, None):
            is_text = key == "text_config"
            own = shrink(type(inner), sizes if is_text else tower_sizes(sizes))
            small[key] = own | {"model_type": inner.model_type}
    return small | REAL_SETTINGS.get(config_class.model_type, {})


def save_small(cls, rng, folder):
    """Returns the folders that were written: none if the class does not take these sizes."""
    saved, sizes, scheme = [], small_sizes(rng), rng.choice(SCHEMES)
    spared = rng.choice(SPARED)
    try:
        config = cls.config_class(**shrink(cls.config_class, sizes))
        with torch.device("meta"):
            model = cls._from_config(config, dtype=torch.bfloat16)
        if model.num_parameters() > MOST_PARAMETERS:
            return saved
        _fill(model.to_empty(device="cpu").state_dict().values())
        model.tie_weights()
        saved.append(_save(model, folder / "floats"))
        saved.append(_save_quantized(copy.deepcopy(model), scheme, spared, folder / scheme))
    except Exception as error:
        print(f"{folder.name}: transformers stops with {error!r:.120}", flush=True)
    return saved


def _fill(tensors):
    """With values that the scan finds nothing in, so that `fix` takes the checkpoint."""
    for tensor in tensors:
        tensor.uniform_(0.25, 1) if tensor.is_floating_point() else tensor.zero_()


def _save(model, folder):
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config") or config
    text |= vendor_keys(text)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _save_quantized(model, scheme, spared, folder):
    groups = {scheme: ["Linear"]}
    ignore = ["re:.*(lm_head|embed_out|gate|router.*|indexer.*|vis(ion|ual).*|audio.*)$"]
    if any(p.dim() == 3 and "experts" in name for name, p in model.named_parameters()):
        ignore.append("re:.*experts.*")
    apply_quantization_config(
        model, QuantizationConfig(config_groups=groups, ignore=ignore + spared)
    )
    _fill(tensor for name, tensor in model.state_dict().items() if name.endswith("_scale"))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    _save(model, folder)
    compressor.update_config(str(folder))
    return folder


def outcome(folder, tp, answer):
    """How `check` stands to vLLM's answer, and why."""
    if answer.fell_short:
        return "no answer", ""
    report = repack.check(folder, tp=tp, gpu="h100", depth="headers")
    findings = [
        f for f in report.findings if f.verdict != "pass" and f.code not in ABOUT_SIDE_FILES
    ]
    errors = [finding for finding in findings if finding.verdict == "fail"]
    reason = "".join(f"{f.code}: {f.message:.200}" for f in (errors or findings)[:1])
    loads = answer.is_sound
    if findings and not errors:
        return "incomplete, loads" if loads else "incomplete, refused", reason
    if loads:
        is_false = any(error.code not in AFTER_LOADING for error in errors)
        return ("false error" if is_false else "loads"), reason
    return ("refused" if errors else "false pass"), answer.fault[:250]


def outcome_of_fix(folder, tp, oracle):
    """What vLLM makes of the copy that `fix` writes for a checkpoint that it refuses."""
    out = folder.with_name(f"{folder.name}-tp{tp}")
    try:
        repack.fix(folder, out, tp=tp, gpu="h100", allow_lossy=True)
    except repack.FixRefusedError:
        return "no fix", ""
    name, reason = outcome(out, tp, oracle.ask(Request(str(out), tp)))
    shutil.rmtree(out)
    return f"{name}, once fixed", reason


def main():
    classes = model_classes()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("model_types", nargs="*", default=[*classes])
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000))
    options = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    print(f"seed {options.seed}", flush=True)
    logger.remove()
    outcomes = defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Oracle(options.python, VLLM, CHIPS["sm_90"]) as oracle,
    ):
        for model_type in options.model_types:
            rng = random.Random(f"{options.seed} {model_type}")
            with redirect_stderr(io.StringIO()):  # progress bars
                folders = save_small(classes[model_type], rng, Path(scratch, model_type))
            for folder, tp in product(folders, TP_SIZES):
                answer = oracle.ask(Request(str(folder), tp))
                found = [outcome(folder, tp, answer)]
                if found[0][0] == "refused" and tp == TP_SIZES[-1]:
                    found.append(outcome_of_fix(folder, tp, oracle))
                for name, reason in found:
                    outcomes[model_type].append(name)
                    if name.startswith(("false", "incomplete, loads")):
                        print(f"{model_type}, {folder.name}, TP {tp}: {name}. {reason}")
            for folder in folders:
                shutil.rmtree(folder)
    tally = Counter(name for names in outcomes.values() for name in names)
    loaded = [names for names in outcomes.values() if any(name.endswith("loads") for name in names)]
    judged = sum("incomplete, loads" not in names for names in loaded)
    print(f"{len(outcomes)} types: {dict(tally)}")
    print(f"{judged} of the {len(loaded)} types that vLLM loads got a verdict.")
    is_right = not any(name.startswith("false") for name in tally)
    return int(not is_right or judged < LEAST_COVERAGE * len(loaded))


if __name__ == "__main__":
    sys.exit(main())
