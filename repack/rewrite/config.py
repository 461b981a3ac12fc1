"""The config.json of a plan's output."""

from collections.abc import Mapping
from dataclasses import replace

from repack.checkpoint.json_file import Json
from repack.errors import UnsupportedError
from repack.formats.methods.detect import METHODS
from repack.formats.methods.method import KEY, LEGACY_KEY
from repack.formats.spec import DENSE, Encoding
from repack.model.identify import text_config
from repack.model.model import with_text_settings
from repack.model.names import flat_spelling
from repack.rewrite.choices import Choices
from repack.rewrite.survey import Survey


def output_config(survey: Survey, choices: Choices, encodings: Mapping[str, Encoding]) -> Json:
    """`encodings` gives the output's, by module. Raises UnsupportedError if none can say them."""
    config = with_text_settings(survey.model.config, changed_sizes(survey, choices))
    if choices.tower_width:
        tower = config["vision_config"] | {"intermediate_size": choices.tower_width}
        config = config | {"vision_config": tower}
    if not needs_new_labels(survey, choices, encodings):
        return config
    method = survey.model.method
    kv_scheme = None if choices.drops_kv_scheme else method.kv_scheme
    config = _without_labels(config)
    if text_config(config) is not config:
        config["text_config"] = _without_labels(config["text_config"])
    if kv_scheme is None and not any(encoding.weights for encoding in encodings.values()):
        return config
    labels = METHODS[choices.method].describe(_linears(survey, encodings), kv_scheme)
    if choices.method == method.name:
        labels |= {key: method.raw[key] for key in method.lasting_keys if key in method.raw}
    if method.attention_groups and not choices.drops_kv_scheme:
        if choices.method != method.name:
            raise UnsupportedError(f"{choices.method.upper()} cannot quantize attention")
        groups = enumerate(method.attention_groups.values(), len(labels["config_groups"]))
        labels["config_groups"] |= {f"group_{number}": group for number, group in groups}
    return config | {KEY: labels}


def changed_sizes(survey: Survey, choices: Choices) -> Json:
    before, after = survey.architecture.geometry, choices.geometry
    experts = survey.architecture.family.experts
    sizes: Json = {}
    if after.mlp != before.mlp:
        sizes["intermediate_size"] = after.mlp
    if experts and after.expert != before.expert:
        sizes[experts.width_key] = after.expert
    if experts and experts.shared == "shared_expert" and after.shared != before.shared:
        sizes["shared_expert_intermediate_size"] = after.shared
    if (after.heads, after.kv_heads) != (before.heads, before.kv_heads):
        sizes["num_attention_heads"] = after.heads
        sizes["num_key_value_heads"] = after.kv_heads
        sizes["head_dim"] = after.head_dim
    return sizes


def needs_new_labels(survey: Survey, choices: Choices, encodings: Mapping[str, Encoding]) -> bool:
    if choices.converted or choices.relabelled or choices.without_kv_scheme:
        return True
    kinds = ((members[0].spec, encodings[kind]) for kind, members in survey.kinds.items())
    return choices.method != survey.model.method.name or any(
        spec is None or _stated(spec.encoding) != _stated(encoding) for spec, encoding in kinds
    )


def _stated(encoding: Encoding) -> Encoding:
    return replace(encoding, quirks=frozenset())


def _without_labels(config: Json) -> Json:
    return {key: value for key, value in config.items() if key not in (KEY, LEGACY_KEY)}


def _linears(survey: Survey, encodings: Mapping[str, Encoding]) -> dict[str, Encoding]:
    """What a config has to speak of, under every name that a loader may give it."""
    naming = survey.architecture.naming
    linears: dict[str, Encoding] = {}
    for name, encoding in {**encodings, naming.head: encodings.get(naming.head, DENSE)}.items():
        if encoding.weights or name != f"{naming.text}embed_tokens":
            listed = survey.modules[name].listed_names if name in survey.modules else [name]
            spellings = [spelling for each in listed for spelling in naming.spellings(each)]
            linears |= dict.fromkeys([*spellings, *map(flat_spelling, spellings)], encoding)
    return linears
