"""Ways of saving a model that transformers reads, and that vLLM's class for it was seen not to."""

from collections.abc import Iterator
from contextlib import suppress

from repack.checkpoint.checkpoint import CONFIG
from repack.engines.kernels.sharded_layer import TO_COMPRESSED_TENSORS
from repack.engines.methods import handling_of
from repack.engines.problem import NOT_KNOWN, REFUSED, WRONG_NUMBERS, Consequence, Problem, merge
from repack.errors import CheckpointError
from repack.formats.format import companion_suffixes
from repack.model.architecture import Architecture
from repack.model.model import Model
from repack.model.module import Module
from repack.model.needs import EditJson, Relabel
from repack.model.slots import TOWER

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


def unloadable_stacks(model: Model) -> Iterator[Problem]:
    for kind in model.kinds:
        first, names = kind[0], [module.name for module in kind]
        if first.is_stacked and first.parts and not first.stack:  # no loader knows `STACK.E`
            stack = first.name.rpartition(".")[0]
            message = f"vLLM wants {stack} as one tensor for all experts."
            yield Problem(REFUSED, message, names, code="class-fault")
        elif first.stack and first.declared.weights and (fate := _fate_of_stack(model, first)):
            outcome = "has no place for" if fate is REFUSED else "was not seen to load"
            message = f"vLLM {outcome} experts in {first.declared.format} that are stacked so."
            yield Problem(fate, message, names, code="class-fault")


def _fate_of_stack(model: Model, module: Module) -> Consequence | None:
    """None if vLLM loads this quantized stack."""
    assert model.architecture and module.stack
    model_class, method = model.architecture.model_class, model.method
    if model_class.transposes_stacks:  # such a class has a loader of its own
        if model_class.model_type.startswith(handling_of(method).stacked_in):
            return None
        return REFUSED if method.config_groups else NOT_KNOWN
    if any(tail.startswith(("_weight", "_input")) for tail in module.stack.tails.values()):
        return REFUSED
    return NOT_KNOWN if companion_suffixes(module.declared) else None


def unrecognised_names(model: Model) -> Iterator[Problem]:
    """vLLM renames the modules that a config lists, and not always to its own names for them."""
    kinds = [kind for kind in model.kinds if model.method.raw and _is_misread(model, kind[0])]
    modules = [module for kind in kinds for module in kind]
    if floats := [module for module in modules if not module.declared.weights]:
        # Names were observed under compressed-tensors, and some towers have others elsewhere.
        is_seen = model.method.config_groups or any(m.slot and m.slot.role != TOWER for m in floats)
        yield Problem(
            WRONG_NUMBERS if is_seen else NOT_KNOWN,
            f"The config does not leave {floats[0].name} out by a name that vLLM's class is seen "
            "to know it by. Built quantized, it stops the loading or has its scales left unset.",
            [module.name for module in floats],
            () if is_seen else (Relabel(),),
            code="misread-config",
            cures=(Relabel(), TO_COMPRESSED_TENSORS),
        )
    if quantized := [module.name for module in modules if module.declared.weights]:
        yield Problem(
            REFUSED,
            f"vLLM finds no scheme for {quantized[0]} under its own name for it. It builds the "
            "module as floats, and stops while loading it.",
            quantized,
            code="misread-config",
            cures=(Relabel(), TO_COMPRESSED_TENSORS),
        )


def _is_misread(model: Model, module: Module) -> bool:
    slot, method = module.slot, model.method
    placement = slot.blueprint.spec.placement if slot else None
    if not (slot and placement) or placement.split == "experts":
        return False
    if slot.is_draft or slot.blueprint.module_class != "Linear":
        return False
    is_known, is_quantized = slot.blueprint.spec.ignorable, bool(module.declared.weights)
    if any(name in slot.fused_name for name in handling_of(method).spared_names):
        return is_quantized
    if method.skips_float_modules and not method.raw.get(method.module_list_key):
        return not is_known and is_quantized != handling_of(method).infers_floats
    if is_known and (is_quantized or (method.module_list_key and slot.blueprint.is_text)):
        return False  # what is left to go wrong with these is found for every release
    block = slot.fused_name.rpartition(".")[0]
    asked = f"{block}.{module.name.rpartition('.')[2]}" if placement.members else slot.fused_name
    spellings = dict.fromkeys(model.naming.spellings(module.name), is_known)
    heeded = spellings | {asked: True, slot.fused_name: True} | slot.other_names(module.name)
    heeded[module.name] = is_known
    if slot.indices and "{i}" not in placement.layer:  # vLLM numbers its layers in another way
        heeded |= {asked: False, slot.fused_name: False}
    patterns = (e for each in method.ignore_lists.values() for e in each if e not in heeded)
    with suppress(CheckpointError):  # a pattern that runs out of time is judged elsewhere
        built = method.encoding_of([name for name in heeded if heeded[name]] or [""], "Linear")
        is_spared = not built.weights or any(method.entry_covers(p, asked) for p in patterns)
        return is_quantized == is_spared
    return False
