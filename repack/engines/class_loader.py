"""Ways of saving a model that transformers reads, and that vLLM's class for it was seen not to."""

from collections.abc import Iterator

from repack.checkpoint.checkpoint import CONFIG
from repack.engines.methods import handling_of
from repack.engines.problem import NOT_KNOWN, REFUSED, Consequence, Problem, merge
from repack.formats.format import companion_suffixes
from repack.model.architecture import Architecture
from repack.model.model import Model
from repack.model.module import Module
from repack.model.needs import EditJson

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
    for kind in (kind for kind in model.kinds if kind[0].is_stacked):
        first, names = kind[0], [module.name for module in kind]
        if first.parts and not first.stack:  # no loader knows `STACK.E`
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
