"""Ways of saving a model that transformers reads, and that vLLM's class for it was seen not to."""

from collections.abc import Iterator

from repack.checkpoint.checkpoint import CONFIG
from repack.engines.problem import NOT_KNOWN, REFUSED, Problem, merge
from repack.model.architecture import Architecture
from repack.model.model import Model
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
