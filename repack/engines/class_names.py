"""Modules that a config's lists miss, as vLLM's class knows them by other names."""

from collections.abc import Iterator
from contextlib import suppress

from repack.engines.kernels.sharded_layer import TO_COMPRESSED_TENSORS
from repack.engines.methods import handling_of
from repack.engines.problem import NOT_KNOWN, REFUSED, WRONG_NUMBERS, Problem
from repack.errors import CheckpointError
from repack.model.catalog import Placement
from repack.model.model import Model
from repack.model.module import Module
from repack.model.needs import Relabel
from repack.model.slots import TOWER, Slot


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
    if not slot or slot.is_draft or slot.blueprint.module_class != "Linear":
        return False
    spec, handling = slot.blueprint.spec, handling_of(method)
    if spec.experts or not spec.placement:
        return False
    is_quantized = bool(module.declared.weights)
    if any(name in slot.fused_name for name in handling.spared_names):
        return is_quantized
    if method.skips_float_modules and not method.raw.get(method.module_list_key):
        return not spec.ignorable and is_quantized != handling.infers_floats
    if spec.ignorable and (is_quantized or (method.module_list_key and slot.blueprint.is_text)):
        return False  # `module_lists` judges these, for every release
    with suppress(CheckpointError):  # a pattern that runs out of time is judged elsewhere
        return is_quantized != _is_built_quantized(model, module.name, slot, spec.placement)
    return False


def _is_built_quantized(model: Model, name: str, slot: Slot, placement: Placement) -> bool:
    """vLLM renames the whole names in a config, and holds its patterns to its own names."""
    block, last = slot.fused_name.rpartition(".")[0], name.rpartition(".")[2]
    part = last if last in placement.members else next(iter(placement.members), None)
    asked = f"{block}.{part}" if part else slot.fused_name

    method, is_known = model.method, slot.blueprint.spec.ignorable
    heeded = dict.fromkeys(model.naming.spellings(name), is_known)
    heeded |= {asked: True, slot.fused_name: True} | slot.other_names(name) | {name: is_known}
    if slot.indices and _is_renumbered(model, placement):
        heeded |= {asked: False, slot.fused_name: False}

    patterns = (e for each in method.ignore_lists.values() for e in each if e not in heeded)
    if any(method.entry_covers(pattern, asked) for pattern in patterns):
        return False
    names = [each for each in heeded if heeded[each]]
    return bool(method.encoding_of(names or [""], "Linear").weights)


def _is_renumbered(model: Model, placement: Placement) -> bool:
    """Whether vLLM numbers some of these layers otherwise. Others may then agree only at 0."""
    blueprints = model.architecture.inventory.blueprints if model.architecture else ()
    layers = (each.spec.placement.layer for each in blueprints if each.spec.placement)
    stem = placement.layer.partition("{i}")[0]
    return any(layer.startswith(stem) and "{i}" not in layer for layer in layers)
