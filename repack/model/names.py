"""The prefixes that tensor names may have, and the ones that a faulty save gives them."""

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

_WRAPPERS = re.compile(r"(?:(?:model|language_model|module|base_model)\.)*")
_LEFTOVERS = re.compile(r"(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_TEXT_STEMS = ("layers.", "embed_tokens.", "norm.")
_FLAT_TOWER = re.compile(r"(?<![^.])vision_tower\.(?!vision_model\.)")

_PROJECTION_KV_SCALE = re.compile(r"\.([kv])_proj\.(?:\1|output)_scale$")

KV_SUFFIXES = (
    *(f".{owner}_{part}" for owner in ("q", "k", "v", "kv") for part in ("scale", "zero_point")),
    ".prob_output_scale",
    *(f".{owner}_proj.output_scale" for owner in "qkv"),
)
NESTED_TOWER = "vision_tower.vision_model."


class Naming(NamedTuple):
    """The prefix of the text model, the name of the head, and the prefix of other towers."""

    text: str = "model."
    head: str = "lm_head"
    towers: str = ""
    multimodal: bool = False
    stray: str = ""
    """A prefix that the text model was saved under, in place of `text`."""

    nests_tower: bool = False
    """vLLM wants the vision tower under `NESTED_TOWER`, a level that transformers 5 dropped."""

    def correct(self, name: str) -> str:
        """The name that loaders look for."""
        if name.startswith(self.text + "layers.") and "._" not in name:
            return name
        if self.stray and name.startswith(self.stray):
            name = name.removeprefix(self.stray)
        elif self.stray and ".lm_head." in name:
            name = name[name.index("lm_head.") :]
        prefix, stem = split_wrappers(_LEFTOVERS.sub("", name))
        if stem.startswith(_TEXT_STEMS):
            return self.text + stem
        if stem.startswith("lm_head."):
            return self.head + stem.removeprefix("lm_head")
        if self.nests_tower:
            stem = _FLAT_TOWER.sub(NESTED_TOWER, stem)
        if self.multimodal and "language_model" in prefix and stem.startswith(("vis", "multi")):
            return self.towers + stem
        return prefix + stem

    def spellings(self, module: str) -> tuple[str, ...]:
        """The names that a config may know a module by, as loaders rename multimodal ones."""
        if not self.multimodal:
            return (module,)
        stem = split_wrappers(module)[1]
        if stem == "lm_head":
            others = [naming.head for naming in _MULTIMODAL]
        elif f"{stem}.".startswith(_TEXT_STEMS):
            others = [naming.text + stem for naming in _MULTIMODAL]
        else:
            others = [stem, f"model.{stem}"]
        return tuple(dict.fromkeys([module, *others]))


_MULTIMODAL = (
    Naming("model.language_model.", "lm_head", "model.", True),
    Naming("language_model.model.", "language_model.lm_head", "", True),
    Naming("model.", "lm_head", "", True),
)


def flat_spelling(name: str) -> str:
    """A name as transformers 5 has it."""
    return name.replace(NESTED_TOWER, "vision_tower.")


def plain_kv_name(name: str) -> str:
    """A KV-cache scale as compressed-tensors names it. Others hang it on the projection."""
    return _PROJECTION_KV_SCALE.sub(r".\1_scale", name) if name.endswith("_scale") else name


def is_mangled(name: str) -> bool:
    """Whether a name is wrong for any architecture."""
    return "language_model.language_model." in name or _LEFTOVERS.search(name) is not None


def split_wrappers(name: str) -> tuple[str, str]:
    """The leading `model.` and the like, and the rest."""
    match = _WRAPPERS.match(name)
    assert match
    return match[0], name[match.end() :]


def find_naming(names: Collection[str], multimodal: bool) -> Naming:
    embeddings = [name.partition("embed_tokens.")[0] for name in names if "embed_tokens." in name]
    prefix = min(embeddings, key=len, default="")
    is_usual = not split_wrappers(_LEFTOVERS.sub("", prefix))[1] or ".layers." in prefix
    if not multimodal:
        return Naming() if is_usual else Naming(stray=prefix)
    if not is_usual:  # a wrapper with its own name for the text model, such as Idefics
        heads = (name.rpartition(".")[0] for name in names if "lm_head." in name)
        return Naming(prefix, next(heads, "lm_head"), "", True)
    prefixes = Counter(name.partition("layers.")[0] for name in names if "layers." in name)
    return max(_MULTIMODAL, key=lambda naming: prefixes[naming.text])
