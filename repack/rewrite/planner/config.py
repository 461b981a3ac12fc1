"""The config.json of a plan's output."""

from collections.abc import Mapping
from dataclasses import replace

from repack.checkpoint.json_file import Json
from repack.engines.layers import absent_parts
from repack.errors import UnsupportedError
from repack.formats.methods.detect import METHODS
from repack.formats.methods.method import KEY, LEGACY_KEY
from repack.formats.spec import DENSE, Encoding
from repack.model.identify import text_config
from repack.model.model import Model
from repack.model.module import Module
from repack.model.names import flat_spelling
from repack.model.settings import with_settings
from repack.rewrite.planner.choices import Choices
from repack.rewrite.planner.source_index import SourceIndex


def output_config(
    source_index: SourceIndex, choices: Choices, encodings: Mapping[str, Encoding]
) -> Json:
    """`encodings` gives the output's, by module. Raises UnsupportedError if none can say them."""
    config = with_settings(source_index.architecture.settings, dict(sorted(choices.sizes)))
    if not needs_new_labels(source_index, choices, encodings):
        return config
    method = source_index.model.method
    kv_scheme = None if choices.drops_kv_scheme else method.kv_scheme
    config = without_quantization(config)
    if kv_scheme is None and not any(encoding.weights for encoding in encodings.values()):
        return config
    labels = METHODS[choices.method].describe(_linears(source_index, encodings), kv_scheme)
    if choices.method == method.name:
        labels |= {key: method.raw[key] for key in method.lasting_keys if key in method.raw}
    if method.attention_groups and not choices.drops_kv_scheme:
        if choices.method != method.name:
            raise UnsupportedError(f"{choices.method.upper()} cannot quantize attention")
        groups = enumerate(method.attention_groups.values(), len(labels["config_groups"]))
        labels["config_groups"] |= {f"group_{number}": group for number, group in groups}
    return config | {KEY: labels}


def needs_new_labels(
    source_index: SourceIndex, choices: Choices, encodings: Mapping[str, Encoding]
) -> bool:
    if choices.converted or choices.relabelled or choices.without_kv_scheme:
        return True
    kinds = ((members[0].spec, encodings[kind]) for kind, members in source_index.kinds.items())
    return choices.method != source_index.model.method.name or any(
        spec is None or _stated(spec.encoding) != _stated(encoding) for spec, encoding in kinds
    )


def _stated(encoding: Encoding) -> Encoding:
    return replace(encoding, quirks=frozenset())


def without_quantization(config: Json) -> Json:
    plain = {key: value for key, value in config.items() if key not in (KEY, LEGACY_KEY)}
    text = text_config(config)
    return plain if text is config else plain | {"text_config": without_quantization(text)}


def _linears(source_index: SourceIndex, encodings: Mapping[str, Encoding]) -> dict[str, Encoding]:
    """What a config has to speak of, under every name that a loader may give it."""
    naming = source_index.architecture.naming
    linears: dict[str, Encoding] = {}
    for name, encoding in {**encodings, naming.head: encodings.get(naming.head, DENSE)}.items():
        if encoding.weights or name != naming.embedding:
            module = source_index.modules.get(name)
            listed = _listed_names(module, source_index.model) if module else [name]
            spellings = [spelling for each in listed for spelling in naming.spellings(each)]
            linears |= dict.fromkeys([*spellings, *map(flat_spelling, spellings)], encoding)
    return linears


def _listed_names(module: Module, model: Model) -> list[str]:
    """With the names that it has in transformers' and vLLM's own classes."""
    others = module.slot.other_names(module.name) if module.slot else {}
    return [*module.listed_names, *others, *absent_parts(module, model)]
