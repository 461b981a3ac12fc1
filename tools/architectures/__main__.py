"""python -m tools.architectures VLLM_PYTHON [MODEL_TYPE ...]

Remakes the table, or only the entries of the model types that are named.
"""

import gzip
import sys
import warnings

import msgspec
import transformers
from msgspec.structs import replace
from transformers.models.auto import modeling_auto

from repack.model import catalog
from tools.architectures.engine import Engine
from tools.architectures.entries import UntraceableError, make_entry
from tools.architectures.formulas import trace_config
from tools.architectures.padding import find_padding
from tools.architectures.vendors import CLASS_NAMES, OTHER_TOWERS

CACHE = "build/vllm-answers"


def model_classes():
    """The generating class of each model type. A wrapper wins over its text model."""
    names = {
        **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    classes = (getattr(transformers, name, None) for name in dict.fromkeys(names.values()))
    return {
        cls.config_class.model_type: cls for cls in classes if getattr(cls, "config_class", None)
    }


def entries_of(engine, model_type, cls):
    towers = [{"vision_config": tower} for tower in OTHER_TOWERS.get(model_type, ())]
    for sub_types in [{}, *towers]:
        try:
            entry, samples = make_entry(engine, cls, sub_types, CLASS_NAMES.get(model_type, []))
            if not entry.failure:
                entry = replace(entry, padding=find_padding(engine, entry, samples))
        except UntraceableError as error:
            print(f"{model_type}: left out, as {error}", flush=True)
        except Exception as error:
            print(f"{model_type}: left out, as tracing it raised {error!r:.200}", flush=True)
        else:
            print(
                f"{model_type}: {entry.failure[:200] or 'recorded'}",
                flush=True,
            )
            yield entry


def config_types(model_type):
    yield model_type
    for sub_config in trace_config(model_type).sub_configs.values():
        if trace_config(sub_config.model_type):
            yield from config_types(sub_config.model_type)


def write_table(models, versions):
    wanted = {
        name
        for entries in models.values()
        for e in entries
        for name in (e.model_type, *e.sub_types.values())
    }
    configs = {
        name: trace_config(name)
        for each in sorted(wanted)
        if trace_config(each)
        for name in config_types(each)
    }
    table = {
        "versions": versions,
        "configs": configs,
        "models": dict(sorted(models.items())),
        "model_types": {
            name: e.model_type for entries in models.values() for e in entries for name in e.classes
        },
    }
    content = msgspec.json.encode(table)
    catalog.TABLE.write_bytes(gzip.compress(content, mtime=0))


def main(python, *chosen):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    engine = Engine(python, CACHE)
    kept = catalog.read_table().models if chosen and catalog.TABLE.exists() else {}
    models = {name: catalog.find_model_classes(name) for name in kept if name not in chosen}
    for model_type, cls in model_classes().items():
        if (not chosen or model_type in chosen) and (
            entries := [*entries_of(engine, model_type, cls)]
        ):
            models[model_type] = entries
    write_table(models, dict(zip(("vllm", "transformers"), engine.versions, strict=True)))


if __name__ == "__main__":
    main(*sys.argv[1:])
