"""Samples a model and its base, layer by layer, and adds what differs to a check."""

import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from repack.engines.problem import NOT_KNOWN, Problem
from repack.model.model import Model
from repack.validate.base_model import matching_base
from repack.validate.check import Outcome
from repack.validate.fleet import Outcomes
from repack.validate.rule import judge
from repack.validate.samples.diagnosis import Diagnosis
from repack.validate.samples.fetching import Side, choose_sample, fetch_sample
from repack.validate.samples.layer import LayerMatch, match_layer
from repack.validate.samples.pairs import Pair, VectorPair, pair_modules, pair_vectors
from repack.validate.samples.result import BaseComparison, Reason
from repack.validate.samples.sampling import Sampling
from repack.validate.subject import Subject
from repack.wording import layer_of
from repack.workers import Progress

_REMEDIES = {
    Reason.UNPAIRED: "Name the model that was quantized, in safetensors, or leave out --base.",
    Reason.UNEXPLAINED: "Check that --base is this model's original. The probe shows if it works.",
}


def check_against_base(
    outcomes: Outcomes, progress: Progress
) -> tuple[Outcomes, BaseComparison | None]:
    """The samples are taken once, however many targets there are."""
    subject = outcomes.by_target[0][0]
    model, base = subject.model, matching_base(subject.model, subject.base)
    if base is None or model.unknown_format or not model.checkpoint.tensors:
        return outcomes, None
    if not (base.checkpoint.tensors or base.checkpoint.unread_weight_files):
        return outcomes, BaseComparison()  # it was named for its config and its tokenizer
    comparison, problems = _compare(model, base, progress)

    def add_findings(subject: Subject, outcome: Outcome) -> Outcome:
        # What another rule has explained needs no second name, and the base settles what is unsure.
        explained = {name for f in outcome.errors if f.stage == "weights" for name in f.modules}
        news = (p for p in problems if not (p.modules and explained.issuperset(p.modules)))
        kept = tuple(
            f
            for f in outcome.findings
            if f.code != "identical-layers" or not comparison.errors.keys() >= {*f.modules}
        )
        found = judge(news, subject.target, "weights")
        return replace(outcome, findings=kept).extended(outcome.requested, found)

    return outcomes.after(add_findings), comparison


def _compare(model: Model, base: Model, progress: Progress) -> tuple[BaseComparison, list[Problem]]:
    """Either may be a Hub repo that was not downloaded."""
    with tempfile.TemporaryDirectory(prefix="repack-") as scratch:
        ours, theirs = Side(model, Path(scratch, "model")), Side(base, Path(scratch, "base"))
        paired = pair_modules(ours.model, theirs.model)
        vectors = pair_vectors(ours.model, theirs.model)
        pairs, bands, left_out = choose_sample(paired, ours, theirs)
        head_size = base.architecture.axes.head_dim if base.architecture else 0
        has_offsets = not base.architecture or base.architecture.has_offset_norms
        sampling = Sampling(bands, bool(ours.copy), bool(theirs.copy), head_size, has_offsets)
        fetch_sample(pairs, vectors, sampling, ours, theirs)
        layers = _match_layers(pairs, vectors, sampling, progress)
        diagnosis = Diagnosis(model, layers, vectors, sampling)
        problems = diagnosis.problems()

    left_out |= diagnosis.set_aside | _unpaired(model, paired)
    left_out = {reason: names for reason, names in left_out.items() if names}
    for reason, names in left_out.items():
        if reason.is_incomplete:
            message, remedy = f"{reason.sentence(names)}.", _REMEDIES.get(reason)
            problems.append(Problem(NOT_KNOWN, message, names, code="not-compared", remedy=remedy))
    comparison = BaseComparison(
        {match.name: match.error for match in diagnosis.modules},
        len(vectors) if diagnosis.modules else 0,
        left_out,
        sum(side.copy.nbytes for side in (ours, theirs) if side.copy),
        diagnosis.is_trained_further,
    )
    return comparison, problems


def _match_layers(
    pairs: list[Pair], vectors: list[VectorPair], sampling: Sampling, progress: Progress
) -> list[LayerMatch]:
    layers: dict[str, tuple[list[Pair], list[VectorPair]]] = defaultdict(lambda: ([], []))
    for pair in pairs:
        layers[layer_of(pair.name)][0].append(pair)
    for vector in vectors:
        layers[layer_of(vector.name)][1].append(vector)
    matches = []
    for members in layers.values():
        matches.append(match_layer(*members, sampling))
        progress("Comparing with the base", len(matches), len(layers))
    return matches


def _unpaired(model: Model, pairs: list[Pair]) -> dict[Reason, list[str]]:
    """A quantized module came from the base. One of floats, such as a head, may have been added."""
    paired, left = {pair.name for pair in pairs}, defaultdict(list)
    for module in model.modules.values():
        is_sound = module.parts and module.reading.decodable  # other rules report the rest
        if is_sound and paired.isdisjoint([module.name, *module.listed_names]):
            is_quantized = module.spec and module.spec.encoding.weights
            left[Reason.UNPAIRED if is_quantized else Reason.NOT_IN_BASE].append(module.name)
    return left
