"""Ways of saving a model that transformers reads, and that vLLM's class for it was seen not to."""

from collections.abc import Iterator
from contextlib import suppress

from repack.checkpoint.checkpoint import CONFIG
from repack.engines.problem import NOT_KNOWN, REFUSED, WRONG_NUMBERS, Problem, merge
from repack.errors import CheckpointError
from repack.model.architecture import Architecture
from repack.model.model import Model
from repack.model.module import Module
from repack.model.needs import EditJson, Relabel

_TIE = "tie_word_embeddings"


def untied_head(model: Model, architecture: Architecture) -> Iterator[Problem]:
    ties = architecture.model_class.ties
    is_heeded = architecture.text.get(_TIE) if ties == "text_config" else ties == "config"
    has_head = model.checkpoint.config_only or model.naming.head in model.modules
    if architecture.tied and architecture.generates and not (is_heeded or has_head):
        reading = f"takes {_TIE} from text_config" if ties else f"ignores {_TIE}"
        yield Problem(
            REFUSED,
            f"vLLM's class for {architecture.model_type} {reading}, and no lm_head is stored, so "
            "the head is never loaded.",
            needs=(EditJson(CONFIG, (ties, _TIE), True),) if ties else (),
            code="unsupported-architecture",
        )


def turned_stacks(model: Model) -> list[Problem]:
    """Only floats were offered to vLLM both ways up. Packed codes are stored upright."""
    problems = []
    for kind in model.kinds:
        stack, slot, spec = kind[0].stack, kind[0].slot, kind[0].spec
        if not (stack and slot and spec) or (spec.encoding.weights and spec.scheme.bits < 8):
            continue
        wanted = slot.blueprint.spec
        is_turned = stack.transposed != (wanted.kind == "Conv1D")
        if is_turned and wanted.fate == "loaded" and not wanted.loads_either_way:
            order = "outputs, inputs" if stack.transposed else "inputs, outputs"
            problems.append(
                Problem(
                    NOT_KNOWN if spec.encoding.weights else REFUSED,
                    f"vLLM's class reads stacked experts as [experts, {order}], and these are "
                    "stored the other way round.",
                    [module.name for module in kind],
                    code="class-fault",
                )
            )
    return merge(problems)


def unrecognised_names(model: Model) -> Iterator[Problem]:
    """vLLM renames the entries of compressed-tensors' ignore list, and not always to its own."""
    kinds = model.kinds if model.method.config_groups else ()
    if misread := [module.name for kind in kinds if _is_misread(model, kind[0]) for module in kind]:
        yield Problem(
            WRONG_NUMBERS,
            f"The config ignores {misread[0]} by a name that vLLM's class does not know it by. "
            "vLLM builds it quantized, and leaves its scales unset.",
            misread,
            code="misread-config",
            cures=(Relabel(),),
        )


def _is_misread(model: Model, module: Module) -> bool:
    slot = module.slot
    placement = slot.blueprint.spec.placement if slot else None
    if not (slot and placement) or placement.split == "experts":
        return False
    if slot.blueprint.module_class != "Linear" or module.declared.weights:
        return False
    method, block = model.method, slot.fused_name.rpartition(".")[0]
    asked = f"{block}.{module.name.rpartition('.')[2]}" if placement.members else slot.fused_name
    heeded = slot.other_names(module.name) | {module.name: slot.blueprint.spec.ignorable}
    names = (*model.naming.spellings(module.name), *heeded, asked, slot.fused_name)
    patterns = (e for each in method.ignore_lists.values() for e in each if e.startswith("re:"))
    with suppress(CheckpointError):  # a pattern that runs out of time is judged elsewhere
        built = method.encoding_of([name for name in names if heeded.get(name, True)], "Linear")
        return bool(built.weights) and not any(method.entry_covers(p, asked) for p in patterns)
    return False
