"""What each file of a checkpoint is, and which weights each loader takes, from names alone."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from fnmatch import translate
from functools import cached_property

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
MISTRAL_CONFIG = "params.json"
MISTRAL_INDEX = "consolidated.safetensors.index.json"
PICKLE_INDEX = "pytorch_model.bin.index.json"
CARD = "README.md"
RECEIPT = "repack.json"
QUANTIZATION_CONFIGS = (
    *("quantize_config.json", "quant_config.json", "quantization_config.json"),
    "hf_quant_config.json",
)
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack")


_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "*vocab.txt", "merges.txt", "normalizer.json", "tekken.json", "*.tiktoken"),
    *("*.model", "tokenizer.model.v[0-9]*"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_SETTINGS_FILES = (
    *(CONFIG, "generation_config.json", "*processor_config.json", "audio_tokenizer_config.json"),
    *(*QUANTIZATION_CONFIGS, "recipe.yaml", RECEIPT),
    *("modules.json", "config_sentence_transformers.json", "sentence_*_config.json"),
)
_NUMBERED_SHARD = re.compile(r"(.+-)(\d{1,6})-of-(\d{1,6})\.safetensors")
_TRAINING_STATE = ("training_args", "optimizer", "scheduler", "scaler", "rng_state")
_MOST_SHARDS = 100_000


def is_hidden(name: str) -> bool:
    return name.startswith(".") or "/." in name


def is_weight_file(name: str) -> bool:
    last = name.rpartition("/")[2]
    return last.endswith(WEIGHT_SUFFIXES) and not last.startswith((".", *_TRAINING_STATE))


def is_numbered_shard(name: str) -> bool:
    return _NUMBERED_SHARD.fullmatch(name) is not None


def is_consolidated(name: str) -> bool:
    """Whether it is named like Mistral's own copy of the weights."""
    return name.endswith(".safetensors") and name.rpartition("/")[2].startswith("consolidated")


@dataclass(frozen=True)
class Manifest:
    names: Collection[str]
    """Every file, at any depth and hidden or not."""

    indexed: Collection[str] = field(default_factory=frozenset)
    """The files that the index names, whether they are there or not."""

    @cached_property
    def top_safetensors(self) -> list[str]:
        """With the hidden ones, which vLLM never loads but whose headers it may parse."""
        return sorted(n for n in self.names if n.endswith(".safetensors") and "/" not in n)

    @cached_property
    def consolidated(self) -> list[str]:
        """One of these, at any depth, turns vLLM to Mistral's layout."""
        return sorted(filter(is_consolidated, self.names))

    @cached_property
    def loose_shards(self) -> list[str]:
        """The files that may hold the model, if no index says which do."""
        names = [name for name in self.top_safetensors if not name.startswith((".", "adapter_"))]
        return [name for name in names if not is_consolidated(name)] or names

    @cached_property
    def shards(self) -> list[str]:
        """The files that hold the model which config.json describes."""
        if self.indexed:
            return sorted(name for name in self.indexed if name in self.names)
        return self.loose_shards

    @cached_property
    def absent_shards(self) -> list[str]:
        """The files that the index, or the numbering of the others, calls for in vain."""
        wanted = self.indexed or _whole_series(self.loose_shards)
        return sorted(name for name in wanted if name not in self.names)

    @cached_property
    def engine_weights(self) -> list[str]:
        """The safetensors files that vLLM's default loader takes."""
        if self.consolidated:
            return [name for name in self.consolidated if "/" not in name]
        if self.indexed:
            return self.shards
        return [name for name in self.top_safetensors if not is_hidden(name)]

    @cached_property
    def transformers_weights(self) -> list[str]:
        """The safetensors files that `from_pretrained` takes."""
        if SINGLE_FILE in self.names:
            return [SINGLE_FILE]
        return self.shards if self.indexed else []

    @cached_property
    def tokenizer_files(self) -> list[str]:
        """With the chat templates."""
        return self._matching(_TOKENIZER_FILES)

    @cached_property
    def settings_files(self) -> list[str]:
        """The configs, and the records of how the weights were made."""
        names = self._matching(_SETTINGS_FILES)
        if self.consolidated:
            names += [name for name in (MISTRAL_CONFIG, MISTRAL_INDEX) if name in self.names]
        return names

    def _matching(self, patterns: Iterable[str]) -> list[str]:
        """Shell patterns, whose wildcards stay within one folder."""
        each = (f"(?=[^/]*(/[^/]*){{{p.count('/')}}}$){translate(p)}" for p in patterns)
        pattern = re.compile("|".join(each))
        return sorted(name for name in self.names if pattern.match(name) and not is_hidden(name))


def _whole_series(shards: Iterable[str]) -> set[str]:
    """Every name in the series of the first numbered shard, which may count from 0."""
    present = list(shards)
    for match in filter(None, map(_NUMBERED_SHARD.fullmatch, present)):
        stem, own, total = match.groups()
        name = f"{stem.replace('%', '%%')}%0{len(own)}d-of-{total}.safetensors"
        first = 0 if name % 0 in present else 1
        return {name % n for n in range(first, first + min(int(total), _MOST_SHARDS))}
    return set()
