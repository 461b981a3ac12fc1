"""The verdict of the engine that `--engine-python` names, and which predictions it overrules."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from repack import wording
from repack.checkpoint.checkpoint import Checkpoint
from repack.engines.chips import cuda_chip
from repack.engines.layers import quantizes_at_load
from repack.engines.oracle.client import Answer, Oracle, Request
from repack.engines.oracle.headers import write_headers, write_unquantized_config
from repack.engines.problem import ENGINE, NOT_KNOWN, REFUSED, WRONG_NUMBERS, Consequence, Problem
from repack.engines.target import Target
from repack.model.model import Model

AFTER_LOADING = {
    "dtype-refused": "quantized kernels refuse a dtype only when they are launched",
    "kernel-limit": "the kernel refuses it after loading",
    "kernel-fault": "the kernel computes wrong numbers",
    "online-rotation": "a bias is refused at the first forward pass",
    "channel-scales-lost": "the kernel reads an empty tensor",
    "fp8-at-load": "weights are quantized on the GPU",
    "gpu-too-new": "the build has no kernels for the GPU",
    "routing-settings": "the router loads, and scores its experts with the wrong function",
    "out-of-memory": "nothing is allocated",
}
WHILE_LOADING = {
    "mixed-fusion": "the fused layer is built one way, and its other parts cannot be loaded",
    "misread-config": "the layer is built otherwise than it is stored",
    "word-split": "the loader cuts packed tensors between words only",
    "group-split": "the loader expects fewer groups than are stored",
    "block-split": "the loader expects fewer shrunken blocks than it makes",
    "expert-zero-points": "the loader has no place for them, or uses the experts' global numbers",
    "unsupported-format": "AWQ's version and GPTQ's checkpoint_format are not checked",
    "unsupported-scheme": "some schemes are built, and fail only on their tensors",
    "unsupported-architecture": "some classes are built, and fail only on their tensors",
    "class-fault": "the class is built, and fails only on its tensors",
    "unquantizable-module": "the module is built as floats, and fails on its tensors",
    "missing-setting": "the model is built otherwise than it is stored",
    "fp8-channel-scales": "the layer is built with one scale",
}
"""The errors that an engine meets later than the oracle looks, with and without tensors."""

_USUAL_CHIPS = tuple(map(cuda_chip, (90, 80, 100)))
"""With no GPU named, the engine is asked about these until one runs the model."""

_NO_SUCH_CLASS = re.compile("are not supported for now|has no SGlang implementation", re.IGNORECASE)
_LONGEST_ERROR = 400


@dataclass(frozen=True)
class Ruling:
    problems: tuple[Problem, ...]
    is_settled: bool
    """The engine answered, one way or the other."""

    has_tensors: bool

    @property
    def runs(self) -> bool:
        return self.is_settled and not self.problems

    def overrules(self, code: str, consequence: Consequence) -> bool:
        """Whether a prediction is moot. Silent faults stand, as the engine cannot see them."""
        if code in AFTER_LOADING:
            return False
        if consequence is NOT_KNOWN:
            return self.is_settled
        return (
            consequence is REFUSED and self.runs and (self.has_tensors or code not in WHILE_LOADING)
        )


def ask_installed(model: Model, target: Target) -> Ruling:
    assert target.engine_python
    checkpoint, rulings = model.checkpoint, []
    has_tensors = bool(checkpoint.tensors) and not quantizes_at_load(model, target)
    with tempfile.TemporaryDirectory(prefix="repack-headers-") as scratch:
        copy, control = Path(scratch, "model"), Path(scratch, "control")
        write_headers(checkpoint, copy, with_tensors=has_tensors)
        write_unquantized_config(checkpoint, control)
        for chip in [target.gpu.chip] if target.gpu else _USUAL_CHIPS:
            engine = target.release.engine
            with Oracle(target.engine_python, engine, chip, target.cuda_toolkit) as oracle:
                answer = oracle.ask(_request(copy, target))
                unasked = _not_asked(answer, oracle, control, checkpoint, target)
            problems = (unasked,) if unasked else tuple(_problems(answer, target))
            rulings.append(Ruling(problems, not unasked, has_tensors))
            if answer.is_sound or answer.fell_short:
                return rulings[-1]
    return next((ruling for ruling in rulings if not ruling.is_settled), rulings[0])


def _request(folder: Path, target: Target) -> Request:
    return Request(
        str(folder), target.tp, target.dtype, target.quantization, target.expert_parallel
    )


def _not_asked(
    answer: Answer, oracle: Oracle, control: Path, checkpoint: Checkpoint, target: Target
) -> Problem | None:
    """A refusal counts only if the same stand-ins can build the model when it is not quantized."""
    if answer.error is None:
        return None
    error = _quote(answer.error)
    if answer.fell_short:
        reason = f"cannot be asked about this model without a GPU: {error}"
    elif target.trust_remote_code and "auto_map" in checkpoint.config:
        reason = f"stops with {error}, but repack does not let it run the checkpoint's code"
    elif _NO_SUCH_CLASS.search(answer.error) or not oracle.ask(Request(str(control))).error:
        return None
    else:
        reason = (
            f"stops with {error}. It does not build the unquantized model either, so the cause "
            "may be the missing GPU"
        )
    return Problem(NOT_KNOWN, f"The installed {target.release} {reason}.", code="engine-not-asked")


def _problems(answer: Answer, target: Target) -> Iterator[Problem]:
    engine, readers = f"The installed {target.release}", (ENGINE,)

    def problem(consequence: Consequence, message: str, layers: Mapping[str, str]) -> Problem:
        return Problem(consequence, message, tuple(layers), code="engine-verdict", readers=readers)

    if answer.error:
        yield problem(REFUSED, f"{engine} stops with {_quote(answer.error)}.", {})
    elif answer.untiled:
        reason = next(iter(answer.untiled.values()))
        yield problem(REFUSED, f"{engine} loads it, but {reason}.", answer.untiled)
    elif answer.misfits:
        reason = next(iter(answer.misfits.values()))
        yield problem(WRONG_NUMBERS, f"{engine} builds it, though {reason}.", answer.misfits)
    elif answer.unloaded:
        names = wording.listing(answer.unloaded, most=2)
        yield problem(WRONG_NUMBERS, f"{engine} starts, and leaves {names} unloaded.", {})


def _quote(error: str) -> str:
    text = " ".join(error.partition(" Supported architectures")[0].split())
    return f'"{text[:_LONGEST_ERROR]}"'
