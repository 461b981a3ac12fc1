"""Calls into transformers: quietly, with no remote code, and with its failures put in our terms."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from repack import limits
from repack.checkpoint.checkpoint import CONFIG
from repack.checkpoint.json_file import Json, dump_json
from repack.errors import CheckpointError, RepackError, UnsupportedError
from repack.model.model import Model
from repack.runtime.rounding import KV_ATTENTION

Network = Any
"""A transformers model that generates text."""

GENERATOR_SUFFIXES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")

_GENERATORS: dict[Any, Any] = {
    transformers.AutoModelForImageTextToText: (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    ),
    transformers.AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForMultimodalLM: modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
}

# We apply quantization ourselves, and the rest can name code to download and run.
_WITHHELD_KEY = re.compile(
    r"(quantization|compression)_config|auto_map|_?(attn|experts)_implementation\w*"
    r"|output_(attentions|hidden_states|router_logits)|return_dict|configuration_files"
)
_LAYER_COUNT_KEY = re.compile(r"(n|num)_(\w+_)?(layers?|blocks)")


@contextmanager
def quiet_library() -> Iterator[None]:
    log = transformers.logging.get_logger()
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.setLevel(level)


@contextmanager
def calling_library(failure: str, error: type[RepackError] = UnsupportedError) -> Iterator[None]:
    """A model class may raise anything at a config that it did not expect."""
    try:
        with torch.no_grad():
            yield
    except RepackError:
        raise
    except Exception as cause:
        reason = " ".join(str(cause).split())[:300]
        raise error(f"{failure}: {type(cause).__name__}: {reason}") from cause


def read_config(model: Model) -> Any:
    model_type, version = model.config.get("model_type"), transformers.__version__
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"transformers {version} has no model type {model_type!r:.60}, "
            "and repack never runs a checkpoint's own code"
        )
    refusal = calling_library(f"transformers {version} refuses {CONFIG}", CheckpointError)
    with TemporaryDirectory() as folder, refusal:  # only a file gets all of its legacy readings
        Path(folder, CONFIG).write_bytes(dump_json(_cleaned(model.config)))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def build_skeleton(config: Any, dtype: torch.dtype, rounds_kv: bool) -> Network:
    """The model with no memory behind its parameters."""
    attention = None
    if rounds_kv:
        attention = KV_ATTENTION
    elif getattr(config.get_text_config(), "attn_logit_softcapping", None):
        attention = "eager"  # the default kernel leaves the cap out
    with calling_library(f"transformers cannot build {config.model_type}"), torch.device("meta"):
        network = _auto_class(config).from_config(
            config,
            dtype=dtype,
            attn_implementation=attention,
            experts_implementation="eager",  # one expert at a time
            trust_remote_code=False,
        )
    return network.eval()


def _auto_class(config: Any) -> Any:
    names = [str(name) for name in config.architectures or ()]
    for auto, classes in _GENERATORS.items():
        usual = classes.get(config.model_type)
        is_generator = not names or any(n == usual or n.endswith(GENERATOR_SUFFIXES) for n in names)
        if usual and is_generator and not getattr(config, "is_encoder_decoder", False):
            return auto
    kind = names[0] if names else config.model_type
    raise UnsupportedError(f"{kind:.60} is not a decoder-only language model")


def _cleaned(settings: Json) -> Json:
    for key, value in settings.items():
        if _LAYER_COUNT_KEY.fullmatch(key) and type(value) is int and value > limits.LAYERS:
            raise CheckpointError(f"{CONFIG}: {key} is over the limit of {limits.LAYERS:,}")
    return {
        key: _cleaned(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not _WITHHELD_KEY.fullmatch(key)
    }
