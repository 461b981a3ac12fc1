"""Checkpoints that differ from what their class saves, in ways that only some readers take."""

from collections.abc import Iterator

from repack.checkpoint.checkpoint import CONFIG
from repack.engines.features import FUSED_ON_DISK
from repack.engines.problem import EVERY_READER, REFUSED, TRANSFORMERS, WRONG_NUMBERS, Problem
from repack.model.fused_on_disk import is_joined
from repack.model.needs import EditJson
from repack.validate.subject import Subject, header_rule
from repack.wording import and_more

_GENERATING = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


@header_rule(
    "warning",
    remedy="Save the model with gate_proj and up_proj apart.",
    symptoms=(r"gate_gate_up_proj", r"'MergedColumnParallelLinear' object has no attribute 'data'"),
    needs_geometry=True,
)
def fused_on_disk(subject: Subject) -> Iterator[Problem]:
    """`gate_proj` and `up_proj` are stored as one `gate_up_proj`, which the model's class lacks.

    vLLM loads that, unless it has a `g_idx`. SGLang stops, and transformers fills both at random.
    """
    kinds = (k for k in subject.model.kinds if k[0].slot and is_joined(k[0].slot.blueprint.spec))
    modules = [module for kind in kinds for module in kind]
    if modules:
        names = [module.name for module in modules]
        is_refused = not subject.target.release.has(FUSED_ON_DISK) or "g_idx" in modules[0].parts
        who = f"{subject.target.release} stops on it" if is_refused else "transformers ignores it"
        yield Problem(
            REFUSED if is_refused else WRONG_NUMBERS,
            f"{names[0]} holds two modules as one{and_more(names)}, and {who}.",
            names,
            readers=EVERY_READER if is_refused else (TRANSFORMERS,),
        )


@header_rule(
    remedy="Name the model's class, as its base does.",
    symptoms=(
        r"named 'lm_head' in \w*(Embedding)?Model\b",
        r"No model architectures are specified",
    ),
    needs_geometry=True,
)
def architectures_missing(subject: Subject) -> Iterator[Problem]:
    """`architectures` names no class that generates, so vLLM builds the model without its head.

    It stops on a stored head. With a tied one it starts, and serves only embeddings.
    """
    model = subject.model
    if model.architecture is None:
        return
    model_class, stated = model.architecture.model_class, model.config.get("architectures")
    generating = [name for name in model_class.classes if name.endswith(_GENERATING)]
    has_head = "lm_head" in model.modules and bool(model.modules["lm_head"].parts)
    if not stated and generating and "modules.json" not in model.checkpoint.store.files:
        yield Problem(
            REFUSED,
            f"{CONFIG} names no architectures, so the engine does not build it as {generating[0]}.",
            needs=(EditJson(CONFIG, ("architectures",), generating[:1]),),
        )
    elif has_head and not (model.architecture.generates or model_class.is_native):
        yield Problem(REFUSED, f"{CONFIG} names a class that has no head, and lm_head is stored.")
