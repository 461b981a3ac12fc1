"""The prefixes that tensor names may have, and the ones that a faulty save gives them."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

_WRAPPERS = re.compile(r"(?:(?:model|language_model|module|base_model)\.)*")
_LEFTOVERS = re.compile(r"(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_LATER = frozenset("123456789")
_PROJECTION_KV_SCALE = re.compile(r"\.([kv])_proj\.(?:\1|output)_scale$")

KV_SUFFIXES = (
    *(f".{owner}_{part}" for owner in ("q", "k", "v", "kv") for part in ("scale", "zero_point")),
    ".prob_output_scale",
    *(f".{owner}_proj.output_scale" for owner in "qkv"),
)
NESTED_TOWER = "vision_tower.vision_model."


class Naming(NamedTuple):
    """The prefix of the text model, and the names of its two ends."""

    text: str = "model."
    head: str = "lm_head"
    embedding: str = "model.embed_tokens"
    multimodal: bool = False
    other_prefixes: tuple[str, ...] = ()
    """What transformers and the engines may have in place of `text`."""

    def spellings(self, module: str) -> tuple[str, ...]:
        """The names that a config may know a module by, as loaders rename prefixes."""
        if not (self.multimodal or self.other_prefixes):
            return (module,)
        if module == self.head:
            others = ["lm_head", "language_model.lm_head"] if self.multimodal else []
        elif self.is_text(module):
            others = [prefix + module.removeprefix(self.text) for prefix in self.other_prefixes]
        else:
            others = [stem_of(module), f"model.{stem_of(module)}"] if self.multimodal else []
        return tuple(dict.fromkeys([module, *others]))

    def is_text(self, name: str) -> bool:
        """Whether a name lies in the text model, and not in a tower or the head."""
        if self.multimodal and self.text in ("", "model."):  # towers share these prefixes
            return name.startswith((f"{self.text}layers.", f"{self.text}norm", self.embedding))
        return name.startswith(self.text)


class StoredNames(frozenset[str]):
    """The names of a checkpoint's tensors, and of the modules and stacks that they belong to."""

    @classmethod
    def of(cls, tensors: Iterable[str], stacks: Iterable[str]) -> "StoredNames":
        """Of a layer's experts it keeps the first, as no other is ever looked for."""
        names = [name for name in tensors if name.partition("experts.")[2][:1] not in _LATER]
        return cls([*names, *(name.rpartition(".")[0] for name in names), *stacks])

    def find(self, name: str) -> str | None:
        """`name` if it is stored, or else the name that differs from it only in its prefix."""
        return name if name in self else self._by_stem.get(stem_of(name))

    @cached_property
    def _by_stem(self) -> dict[str, str]:
        names = sorted(self)
        embeddings = (n.removesuffix("embed_tokens") for n in names if n.endswith("embed_tokens"))
        stray = min(embeddings, key=len, default="")
        return {stem_of(n): n for n in names} | {stem_of(n.removeprefix(stray)): n for n in names}


def flat_spelling(name: str) -> str:
    """A name as transformers 5 has it."""
    return name.replace(NESTED_TOWER, "vision_tower.")


def plain_kv_name(name: str) -> str:
    """A KV-cache scale as compressed-tensors names it. Others hang it on the projection."""
    return _PROJECTION_KV_SCALE.sub(r".\1_scale", name) if name.endswith("_scale") else name


def is_mangled(name: str) -> bool:
    """Whether a name is wrong for any architecture."""
    return "language_model.language_model." in name or _LEFTOVERS.search(name) is not None


def stem_of(name: str) -> str:
    """What is left of a name without the prefixes that differ between ways of saving."""
    return _WRAPPERS.sub("", _LEFTOVERS.sub("", name) if "._" in f".{name}" else name, count=1)
