"""Samples a model and its base, layer by layer, and says what differs."""

import tempfile
from collections import defaultdict
from pathlib import Path

from repack.engines.problem import Problem
from repack.model.model import Model
from repack.validate.samples.fetching import Side, choose_sample, fetch_sample
from repack.validate.samples.judging import Judgement
from repack.validate.samples.layer import match_layer
from repack.validate.samples.pairs import Pair, VectorPair, pair_modules, pair_vectors
from repack.validate.samples.result import BaseComparison
from repack.validate.samples.sampling import Sampling
from repack.wording import layer_of
from repack.workers import Progress, no_progress

UNPAIRED = "none of its modules has their name and shape, and decodes"


def compare_with_base(
    model: Model, base: Model, progress: Progress = no_progress
) -> tuple[BaseComparison, list[Problem]]:
    """Either may be a Hub repo that was not downloaded."""
    with tempfile.TemporaryDirectory(prefix="repack-") as scratch:
        ours, theirs = Side(model, Path(scratch, "model")), Side(base, Path(scratch, "base"))
        paired = pair_modules(ours.model, theirs.model)
        vectors = pair_vectors(ours.model, theirs.model)
        pairs, bands, left_out = choose_sample(paired, ours, theirs)
        sampling = Sampling(bands, bool(ours.copy), bool(theirs.copy), _head_size(base))
        fetch_sample(pairs, vectors, sampling, ours, theirs)

        layers: dict[str, tuple[list[Pair], list[VectorPair]]] = defaultdict(lambda: ([], []))
        for pair in pairs:
            layers[layer_of(pair.name)][0].append(pair)
        for vector in vectors:
            layers[layer_of(vector.name)][1].append(vector)
        matches = []
        for members in layers.values():
            matches.append(match_layer(*members, sampling))
            progress("Comparing with the base", len(matches), len(layers))
        judgement = Judgement(model, matches, vectors)
        problems = judgement.problems()

    named = {pair.name for pair in paired}
    stored = (module for module in model.modules.values() if module.parts)
    left_out[UNPAIRED] = [m.name for m in stored if named.isdisjoint([m.name, *m.listed_names])]
    comparison = BaseComparison(
        {match.pair.name: match.error for match in judgement.modules},
        len(vectors) if judgement.modules else 0,
        {why: names for why, names in (judgement.set_aside | left_out).items() if names},
        sum(side.copy.nbytes for side in (ours, theirs) if side.copy),
        judgement.is_trained_further,
    )
    return comparison, problems


def _head_size(model: Model) -> int:
    return model.architecture.axes.head_dim if model.architecture else 0
