"""Zero points and group indices that do not mean what the config says."""

from collections.abc import Iterator
from dataclasses import replace

from repack.checkpoint.checkpoint import CONFIG
from repack.engines.problem import (
    EVERY_READER,
    NOT_KNOWN,
    OTHER_LOADERS,
    TRANSFORMERS,
    WRONG_NUMBERS,
    Problem,
    Reader,
)
from repack.formats.spec import Quirk
from repack.model.model import Model
from repack.model.needs import Reencode
from repack.validate.edits import set_quantization
from repack.validate.modules import with_quirk
from repack.validate.scan import damage
from repack.validate.scan.results import ScanResults, value_rule
from repack.validate.subject import Subject, header_rule


@value_rule("warning", remedy="Label the zero points with the version that they follow.")
def zero_point_version(scanned: ScanResults) -> Iterator[Problem]:
    """Symmetric GPTQ zero points follow one version of the format, and the config names the other.

    Version 1 stores each zero point less one. A reader that trusts the label is off by one step
    in every weight. Marlin ignores `qzeros` in symmetric models, so this is an error only where
    the target's kernel reads them.
    """
    model = scanned.model
    for kind, version in ((damage.V2_ZEROS, 2), (damage.V1_ZEROS, 1)):
        if (problem := scanned.take(kind)) is None:
            continue
        if _is_everywhere(model, problem, "qzeros"):
            edits = set_quantization(model, model.method.zero_version_setting(version))
            problem = replace(problem, needs=(*edits, Reencode()))
        yield replace(problem, readers=_readers_of_zero_points(scanned.subject))


@header_rule(remedy="State the version of the zero points in config.json.")
def zero_point_version_unstated(subject: Subject) -> Iterator[Problem]:
    """Only quantize_config.json says that the zero points follow GPTQ v2, or it disagrees.

    Engines and transformers read config.json, and so take them for v1, which is one step off. If
    the two files name different versions, asymmetric weights have two readings.
    """
    model, method = subject.model, subject.model.method
    if method.side_format is None:
        return
    side_file = method.side_files[0]
    if names := with_quirk(model, Quirk.V2_ZEROS):
        yield Problem(
            WRONG_NUMBERS,
            f"Only {side_file} says that the zero points are GPTQ v2. A loader that reads "
            f"{CONFIG} takes them for v1, and shifts every weight by one step.",
            names,
            set_quantization(model, method.zero_version_setting(2)),
            readers=_readers_of_zero_points(subject),
        )
    unsure = with_quirk(model, Quirk.UNLABELLED)
    if names := [n for n in unsure if (s := model.modules[n].spec) and not s.scheme.symmetric]:
        message = f"{CONFIG} and {side_file} name different versions of GPTQ's zero points."
        yield Problem(NOT_KNOWN, message, names)


@value_rule(remedy="Say in the config that the weights are asymmetric.")
def zero_points_not_symmetric(scanned: ScanResults) -> Iterator[Problem]:
    """The config says that weights are symmetric, but `qzeros` holds other zero points.

    vLLM believes the config and drops `qzeros`. If most zero points are off, the flag was edited
    to get the model to load. If a few are, the tensor is damaged.
    """
    model = scanned.model
    setting = model.method.asymmetric_setting
    if problem := scanned.take(damage.ASYMMETRIC_ZEROS):
        if _is_everywhere(model, problem, "qzeros"):
            problem = replace(problem, needs=set_quantization(model, setting))
        for key, value in setting.items():
            message = f"The config has {key}: {str(not value).lower()}, so engines ignore them."
            problem = replace(problem, message=message)
        yield problem


@value_rule(remedy="Quantize again, symmetric or to a format that can store a zero point of 0.")
def zero_point_wrap(scanned: ScanResults) -> Iterator[Problem]:
    """GPTQ v1 cannot store a zero point of 0, and this checkpoint has one.

    AutoGPTQ sets every higher bit of the word, which loses the neighbouring zero points: an
    error. GPTQModel borrows from the next field, which loses nothing, but kernels that add one
    field by field read it wrongly: an error on those. If the config names neither, the bytes have
    two readings, and repack picks neither.
    """
    if problem := scanned.take(damage.WRAPPED_ZEROS):
        yield replace(problem, readers=_readers_of_zero_points(scanned.subject))


value_rule.describe(
    "group-index-damaged",
    """`g_idx` names a group that does not exist, or gives groups of the wrong size.

    Kernels index the scales with it unchecked, or sort by it and assume whole groups.
    """,
    remedy="Download the checkpoint again. If it is the same, quantize the model again.",
)


@value_rule(remedy="Set desc_act to what g_idx shows.")
def act_order_label(scanned: ScanResults) -> Iterator[Problem]:
    """The config's act-order flag does not match `g_idx`.

    With `desc_act: false`, vLLM drops a shuffled `g_idx` and gives most inputs the wrong scale:
    an error. With the flag set and every `g_idx` in natural order, the flag only keeps engines
    from loading the model: a warning.
    """
    model = scanned.model
    undeclared, unused = scanned.take(damage.UNDECLARED_ORDER), scanned.take(damage.UNUSED_ORDER)
    if undeclared:
        yield replace(undeclared, needs=set_quantization(model, model.method.act_order_setting))
    elif unused and _is_everywhere(model, unused, "g_idx", "weight_g_idx"):
        yield unused


def reads_zero_points(subject: Subject) -> bool:
    """Of vLLM's kernels for GPTQ, only Exllama decodes `qzeros` as they are stored."""
    return any("Exllama" in kernel for kernel in subject.prediction.kernels.values())


def _readers_of_zero_points(subject: Subject) -> tuple[Reader, ...]:
    return EVERY_READER if reads_zero_points(subject) else (TRANSFORMERS, OTHER_LOADERS)


def _is_everywhere(model: Model, problem: Problem, *suffixes: str) -> bool:
    """Whether every module that has such a tensor has the problem, so that a label is to blame."""
    holders = (m for m in model.modules.values() if not m.parts.keys().isdisjoint(suffixes))
    return len(problem.modules) == sum(1 for _ in holders)
