"""Whether a release of vLLM has a class for the model, and knows its quantization method."""

from collections.abc import Callable, Iterator

from repack import wording
from repack.checkpoint.checkpoint import CONFIG
from repack.checkpoint.json_file import Json
from repack.engines.problem import NOT_KNOWN, REFUSED, Problem
from repack.engines.readers.tables import (
    REGISTRIES,
    Registry,
    registries_around,
    registries_of,
    registry_of,
)
from repack.engines.releases import Release, newest
from repack.engines.target import Target
from repack.model.config_classes import CONFIG_CLASSES, ConfigClass, text_settings

_WRAPPER = "ForConditionalGeneration"


def architecture_problems(config: Json, target: Target, *, was_built: bool) -> Iterator[Problem]:
    """`was_built` says that the release was seen to build the model, with whichever class."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        return
    config_class, names = CONFIG_CLASSES.get(model_type), stated_architectures(config)
    has_class = config_class is not None or _has_own_config_class(model_type, target.release)
    if not has_class and (problem := _unknown_model_type(config, target)):
        yield problem
        return
    names = names or (config_class.models if config_class else ())

    def is_registered(registry: Registry) -> bool:
        return any(_class_for(name, registry) for name in names)

    if not any(map(is_registered, registries_around(target.release))):
        if not was_built:
            yield _unregistered(config, config_class, target, is_registered)
    elif stated := stated_architectures(config):
        yield from _only_activation(config, stated[0], target.release)


def stated_architectures(config: Json) -> tuple[str, ...]:
    names = config.get("architectures")
    return tuple(map(str, names)) if isinstance(names, list) else ()


def has_remote_code(config: Json, auto_class: str) -> bool:
    """Whether `auto_map` names code in the checkpoint for a class such as `AutoConfig`."""
    code = config.get("auto_map")
    return isinstance(code, dict) and any(name.startswith(auto_class) for name in code)


def lacking_method(name: str, release: Release) -> str | None:
    """A sentence that says that the release does not know this `quant_method`, if it does not."""
    if any(name in registry.methods for registry in registries_around(release)):
        return None
    return _lacks(release, f"the quantization method {name!r:.40}", lambda r: name in r.methods)


def embedding_match(config: Json, release: Release) -> str:
    """Whether the quantization config reaches the embedding `by name`, `by class` or `never`."""
    registry = registry_of(release)
    found = (registry.embeddings.get(name) for name in stated_architectures(config))
    return next(filter(None, found), "by name")


def _has_own_config_class(model_type: str, release: Release) -> bool:
    return any(model_type in registry.model_types for registry in registries_around(release))


def _class_for(name: str, registry: Registry) -> str | None:
    """vLLM serves a base model or a classifier with the class of the same stem."""
    ending = next((suffix for suffix in registry.suffixes if name.endswith(suffix)), None)
    others = [name.replace(ending, suffix) for suffix in registry.suffixes] if ending else []
    if ending == "ForCausalLM":
        others = [other for other in others if not other.endswith(_WRAPPER)]
    return next((each for each in (name, *others) if each in registry.architectures), None)


def _unknown_model_type(config: Json, target: Target) -> Problem | None:
    model_type = f"{config['model_type']!r:.60}"
    if not has_remote_code(config, "AutoConfig"):
        message = (
            f"Neither transformers nor {target.release} knows the model_type {model_type}, and "
            f"{CONFIG} has no auto_map that leads to a config class."
        )
        return Problem(REFUSED, message, code="unsupported-architecture")
    if target.trust_remote_code:
        return None
    message = (
        f"Only the checkpoint's own code knows the model_type {model_type}. Without "
        '--trust-remote-code, the engine stops with "Failed to load the model config".'
    )
    return Problem(REFUSED, message, code="remote-code")


def _unregistered(
    config: Json,
    config_class: ConfigClass | None,
    target: Target,
    is_registered: Callable[[Registry], bool],
) -> Problem:
    release, registry = target.release, registry_of(target.release)
    names = wording.listing(f"{name:.80}" for name in stated_architectures(config))
    what = f"{config['model_type']:.60}" + (f" ({names})" if names else "")
    wrappers = {n.replace("ForCausalLM", _WRAPPER) for n in stated_architectures(config)}
    if registry.suffixes and not wrappers.isdisjoint(registry.architectures):
        message = f"{release} takes {what} for its vision-language class, and stops on the config."
        return Problem(REFUSED, message, code="unsupported-architecture")
    has_code = target.trust_remote_code and has_remote_code(config, "AutoModel")
    is_in_transformers = config_class is not None and config_class.suits_vllm_backend
    # A class that vLLM gained later is also newer than the transformers of an old release.
    is_too_new = registry.transformers < 5 and is_registered(registry_of(newest(release.engine)))
    if registry.has_transformers_backend and (has_code or is_in_transformers) and not is_too_new:
        message = (
            f"{release} has no class for {what}. It falls back to its transformers backend, "
            "and repack does not know whether that runs this model."
        )
        return Problem(NOT_KNOWN, message, code="unsupported-architecture")
    return Problem(REFUSED, _lacks(release, what, is_registered), code="unsupported-architecture")


def _only_activation(config: Json, name: str, release: Release) -> Iterator[Problem]:
    registry, settings = registry_of(release), text_settings(config)
    required = registry.activations.get(_class_for(name, registry) or "")
    key = "hidden_activation" if "hidden_activation" in settings else "hidden_act"
    if required and isinstance(stated := settings.get(key), str) and stated != required:
        message = f"{release} takes only {required} as the {key} of {name}, not {stated!r:.40}."
        yield Problem(REFUSED, message, code="unsupported-architecture")


def _lacks(release: Release, what: str, has: Callable[[Registry], bool]) -> str:
    names, table = registries_of(release.engine), REGISTRIES[release.engine]
    having = {version: name for version, name in names.items() if has(table[name])}
    if later := [name for version, name in having.items() if version > release.version]:
        return f"{release} does not support {what}; {later[0]} does."
    if having:
        return f"{release} does not support {what}; {having[max(having)]} did."
    return f"No release of {release.title} that repack knows supports {what}."
