"""python -m tools.architectures VLLM_PYTHON [MODEL_TYPE ...]

Remakes the table, or only the entries of the model types that are named.
"""

import sys
import warnings

import msgspec
import transformers

from repack import wording
from repack.model.catalog import CONFIG_FORMULAS, MODEL_CLASSES
from tools.architectures.engine import Engine
from tools.architectures.entries import UntraceableError, make_entry
from tools.architectures.formulas import trace_config
from tools.architectures.samples import model_classes
from tools.architectures.vendors import CLASS_NAMES, OTHER_TOWERS
from tools.readers.tables import write_table

CACHE = "build/vllm-answers"


def outcome(entry):
    """A tensor that vLLM never takes may show that its class reads a key of the vendor's."""
    layers = (g for g in entry.groups if "{i}" in g.name and "bias" not in str(g.scope))
    unloaded = [g.name for g in layers if g.forms[0][0].fate in ("skipped", "refused")]
    return (
        f"recorded, but vLLM does not load {wording.listing(unloaded, most=3)}"
        if unloaded
        else "recorded"
    )


def entries_of(engine, model_type, cls):
    towers = [{"vision_config": tower} for tower in OTHER_TOWERS.get(model_type, ())]
    for sub_types in [{}, *towers]:
        try:
            entry = make_entry(engine, cls, sub_types, CLASS_NAMES.get(model_type, []))
        except UntraceableError as error:
            print(f"{model_type}: left out, as {error}", flush=True)
        except Exception as error:
            print(f"{model_type}: left out, as tracing it raised {error!r:.200}", flush=True)
        else:
            print(f"{model_type}: {entry.failure[:200] or outcome(entry)}", flush=True)
            yield entry


def config_types(model_type):
    yield model_type
    for sub_config in trace_config(model_type).sub_configs.values():
        if trace_config(sub_config.model_type):
            yield from config_types(sub_config.model_type)


def write_tables(models):
    entries = [entry for each in models.values() for entry in each]
    wanted = {name for entry in entries for name in (entry.model_type, *entry.sub_types.values())}
    names = {name for each in wanted if trace_config(each) for name in config_types(each)}
    formulas = {name: trace_config(name) for name in names}
    for table, rows in ((MODEL_CLASSES, models), (CONFIG_FORMULAS, formulas)):
        write_table(table.path, msgspec.to_builtins(dict(sorted(rows.items()))))


def main(python, *chosen):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    engine = Engine(python, CACHE)
    models = {name: MODEL_CLASSES[name] for name in MODEL_CLASSES if chosen and name not in chosen}
    for model_type, cls in model_classes().items():
        is_wanted = not chosen or model_type in chosen
        if is_wanted and (entries := [*entries_of(engine, model_type, cls)]):
            models[model_type] = entries
    write_tables(models)


if __name__ == "__main__":
    main(*sys.argv[1:])
