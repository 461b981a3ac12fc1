"""Prints the names that the transformers on the path knows, for `tools.readers.releases`."""

import json
import re

import torch
import transformers
from transformers import LlamaConfig, configuration_utils
from transformers.activations import ACT2FN
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tools.readers.tables import succeeds

ROPE_SETTINGS = {
    "factor": 2.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
    "short_factor": [1.0] * 64,
    "long_factor": [1.0] * 64,
}


def required_keys(rope_type: str) -> list[str]:
    def without(key: str) -> dict[str, object]:
        return {"rope_type": rope_type} | {k: v for k, v in ROPE_SETTINGS.items() if k != key}

    return [key for key in ROPE_SETTINGS if not succeeds(LlamaConfig, rope_scaling=without(key))]


def main() -> None:
    layer_types = configuration_utils.ALLOWED_LAYER_TYPES
    known_names = {
        "activations": ACT2FN,
        "dtypes": [name for name, value in vars(torch).items() if isinstance(value, torch.dtype)],
        "layer_types": [
            *getattr(configuration_utils, "ALLOWED_ATTN_LAYER_TYPES", layer_types),
            *getattr(configuration_utils, "_LEGACY_LAYER_TYPE_REMAP", ()),
        ],
        "mlp_layer_types": getattr(configuration_utils, "ALLOWED_MLP_LAYER_TYPES", ()),
        "tokenizers": filter(re.compile(r"Tokenizer(Fast)?$|Backend$").search, dir(transformers)),
    }
    rope_keys = {name: required_keys(name) for name in ("default", *ROPE_INIT_FUNCTIONS)}
    print(json.dumps({k: sorted({*v}) for k, v in known_names.items()} | {"rope_keys": rope_keys}))


if __name__ == "__main__":
    main()
