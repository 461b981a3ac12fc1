"""Tells damage from what was done to the whole model on purpose: rotation, or more training."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from math import sqrt
from statistics import median

import numpy as np

from repack import wording
from repack.checkpoint.tensor import Array
from repack.engines.problem import SUSPICIOUS, WRONG_NUMBERS, Problem, merge
from repack.formats.spec import Encoding
from repack.model.model import Model
from repack.validate.modules import readers_of
from repack.validate.samples.layer import CAST_ERROR, LayerMatch
from repack.validate.samples.match import ModuleMatch
from repack.validate.samples.pairs import VectorPair
from repack.validate.samples.sample import relative_error
from repack.wording import layer_of

SAME_SIGNS = 0.85
"""This share of equal signs shows which of the base's modules a misplaced one is."""

MOST_SEARCHES = 256
FEW = 0.25
"""Past this share of modules, a change is taken to be the whole model's."""

VECTOR_DRIFT = 0.01
VECTOR_DAMAGE = 0.1
TRAINING_DRIFT = 0.2
LEAST_DRIFT = 0.02
"""These four are relative errors."""

FEWEST_PEERS = 8
LEAST_EXCESS = 1.15
MOST_EXCESS = 3
"""How many times its peers' noise a module may have: after plain rounding, and after any other."""

PLAIN_STEPS = 0.46  # nine tenths of the weights lie within 0.45 steps of the nearest code
PLAIN_SPREAD = 1.03
NOISE_ERROR = 3  # over the root of a sample's size, it bounds the chance error of its noise

ROTATED = "they were rotated or reordered"
RETRAINED = "the model was rotated or retrained, or has another base"

ZEROED = Problem(WRONG_NUMBERS, "The base has weights there.", code="zeroed-module")
MISPLACED = Problem(WRONG_NUMBERS, "Modules were swapped or repeated.", code="misplaced-module")
FOREIGN = Problem(WRONG_NUMBERS, "No rounding explains that.", code="foreign-module")
RESCALED = Problem(WRONG_NUMBERS, "No norm or neighbour makes up for it.", code="rescaled-module")
OFFSET_NORM = Problem(
    WRONG_NUMBERS,
    "The norm multiplies by one plus its weight, so the factor does not cancel.",
    code="smoothed-offset-norm",
)
DRIFTED = Problem(SUSPICIOUS, "It may come from another training run.", code="drifted-module")


class Judgement:
    def __init__(self, model: Model, layers: Sequence[LayerMatch], vectors: Sequence[VectorPair]):
        self._model, self._all_vectors = model, vectors
        self._all = [match for layer in layers for match in layer.modules]
        self._vectors = {v: error for layer in layers for v, error in layer.vectors.items()}
        self._origins: dict[ModuleMatch, str | None] = {}
        self._plainly_smoothed = [name for layer in layers for name in layer.plain_smoothed_norms]
        self.is_trained_further = self._shows_training()
        self.set_aside: dict[str, list[str]] = {}
        """The modules that cannot be compared, by the reason."""

        if self._is_another_model():
            self.set_aside[RETRAINED], self._vectors = [m.pair.name for m in self._all], {}
            self.is_trained_further = False
        else:
            self.set_aside[ROTATED] = self._rotated_modules()
        aside = {name for names in self.set_aside.values() for name in names}
        self.modules = [match for match in self._all if match.pair.name not in aside]

    def problems(self) -> list[Problem]:
        aside = set(self._all).difference(self.modules)
        judged = (m for m in self._all if m not in aside or (m.state == "zero" and not m.part))
        found = list(map(self._module_problem, judged))
        found += map(self._vector_problem, self._vectors)
        found += self._wrongly_smoothed_norms()
        if not self.is_trained_further:
            found += self._drifted_modules()
        problems = merge(filter(None, found))
        return [replace(each, readers=readers_of(self._model, each.modules)) for each in problems]

    def _shows_training(self) -> bool:
        """Whether most of what no quantizer touches has moved a little."""
        floats = (m for m in self._all if not _is_lossy(m.pair.encoding) and m.state != "unrelated")
        errors = [*self._vectors.values(), *(match.error for match in floats)]
        moved = [error for error in errors if error > CAST_ERROR / 2]
        return 2 * len(moved) > len(errors) and median(moved) < TRAINING_DRIFT

    def _is_another_model(self) -> bool:
        """Damage spares some modules. Rotation and training may spare the embedding at most."""
        unrelated = sum(match.state == "unrelated" for match in self._all) / max(len(self._all), 1)
        if self.is_trained_further:
            return unrelated > FEW
        if not any(match.is_related for match in self._all if match.pair.is_vocabulary):
            return unrelated > 1 - FEW
        inner = [match for match in self._all if not match.pair.is_vocabulary]
        inner = [match for match in inner if _is_lossy(match.pair.encoding)] or inner
        return not any(match.is_related for match in inner) and self._are_strangers(inner)

    def _rotated_modules(self) -> list[str]:
        """A rotation changes a block's output together with what feeds it, in every layer."""
        kinds: dict[str, list[ModuleMatch]] = defaultdict(list)
        for match in self._all:
            kinds[wording.name_pattern(match.pair.name)].append(match)
        strangers = [members for members in kinds.values() if self._are_strangers(members)]
        if self._model.method.is_rotated:
            return [match.pair.name for members in strangers for match in members]
        blocks: dict[str, list[list[ModuleMatch]]] = defaultdict(list)
        for members in strangers:
            blocks[wording.name_pattern(members[0].pair.block)].append(members)
        return [
            match.pair.name
            for block in blocks.values()
            if len(block) > 1 and any(members[0].pair.ends_block for members in block)
            for members in block
            for match in members
        ]

    def _are_strangers(self, members: list[ModuleMatch]) -> bool:
        unrelated = [match for match in members if match.state == "unrelated"]
        return len(unrelated) > (1 - FEW) * len(members) and not self._origin(unrelated[0])

    def _origin(self, match: ModuleMatch) -> str | None:
        """The base's module that this one holds, if it is another than its own."""
        if match not in self._origins and len(self._origins) < MOST_SEARCHES:
            others, signs = self._base_sketches[match.pair.shape, len(match.sketches[1])]
            products = signs * match.sketches[0]
            shares = (products > 0).sum(axis=1) / np.maximum((products != 0).sum(axis=1), 1)
            best = others[shares.argmax()]
            is_found = best is not match and shares.max() > SAME_SIGNS
            self._origins[match] = best.pair.theirs.name if is_found else None
        return self._origins.get(match)

    @cached_property
    def _base_sketches(self) -> dict[Hashable, tuple[list[ModuleMatch], Array]]:
        alike: dict[Hashable, list[ModuleMatch]] = defaultdict(list)
        for match in self._all:
            alike[match.pair.shape, len(match.sketches[1])].append(match)
        return {key: (each, np.stack([m.sketches[1] for m in each])) for key, each in alike.items()}

    def _module_problem(self, match: ModuleMatch) -> Problem | None:
        name, where = match.pair.name, f" in {match.part}" if match.part else ""
        if match.state == "zero":
            return ZEROED.at(name, f"{name} is zero{where}")
        if match.state == "unrelated":
            if not match.part and (origin := self._origin(match)):
                return MISPLACED.at(name, f"{name} holds the base's {origin}")
            if match.part and self.is_trained_further:
                return None
            return FOREIGN.at(name, f"{name} is unrelated to the base's{where}")
        if match.state == "matches" or self.is_trained_further:
            return None
        if match.partner:
            return RESCALED.at(
                name, f"The factors that smooth {name} and {match.partner} do not cancel"
            )
        if match.gain:
            return RESCALED.at(name, f"{name} is {match.gain:.3g} times the base's")
        return RESCALED.at(name, f"{name} has the base's signs, but other sizes")

    def _vector_problem(self, vector: VectorPair) -> Problem | None:
        name, error, (ours, theirs) = vector.name, self._vectors[vector], vector.values
        if error <= VECTOR_DRIFT or not np.isfinite(theirs).all():
            return None
        if not ours.any():
            return ZEROED.at(name, f"{name} is zero")
        for other in self._all_vectors:
            values = other.values[1]
            if values.shape == ours.shape and relative_error(ours, values) < CAST_ERROR:
                return MISPLACED.at(name, f"{name} holds the base's {other.name}")
        if self.is_trained_further or self._lacks_witness(vector):
            return None
        gain = float(ours @ theirs / (theirs @ theirs)) if theirs.any() else 0
        if gain and relative_error(ours, gain * theirs) < VECTOR_DRIFT:
            return RESCALED.at(name, f"{name} is {gain:.3g} times the base's")
        kind = DRIFTED if error < VECTOR_DAMAGE else FOREIGN
        return kind.at(name, f"{name} differs from the base's by {error:.0%}")

    def _wrongly_smoothed_norms(self) -> Iterator[Problem]:
        architecture = self._model.architecture
        if architecture and architecture.model_class.offset_norms:
            for name in self._plainly_smoothed:
                if architecture.naming.is_text(name) and name.endswith("layernorm.weight"):
                    yield OFFSET_NORM.at(name, f"{name} was divided by a smoothing factor")

    def _lacks_witness(self, vector: VectorPair) -> bool:
        """Whether the modules that could have shown it to be smoothed cannot be compared."""
        layer, width = layer_of(vector.name), len(vector.values[0])
        neighbours = [m for m in self._all if layer_of(m.pair.name) == layer]
        return not neighbours or any(
            not match.is_related and width in match.pair.shape for match in neighbours
        )

    def _drifted_modules(self) -> Iterator[Problem]:
        """One quantizer leaves about the same noise in modules of one kind, or of one layer."""
        alike: dict[Encoding, list[ModuleMatch]] = defaultdict(list)
        for match in self.modules:
            if match.state == "matches":
                alike[match.pair.encoding].append(match)
        moved = {layer_of(v.name) for v, error in self._vectors.items() if error > VECTOR_DRIFT}
        for encoding, peers in alike.items():
            usual = median(match.noise for match in peers) if _is_lossy(encoding) else 0
            by_kind = _noises(peers, wording.name_pattern)
            limits = {
                kind: _noise_limit(noises, usual, encoding) for kind, noises in by_kind.items()
            }
            by_layer = {layer: median(each) for layer, each in _noises(peers, layer_of).items()}
            for match in peers:
                name, limit = match.pair.name, limits[wording.name_pattern(match.pair.name)]
                if usual and layer_of(name) not in moved:  # auto-round tunes layer by layer
                    limit = max(
                        limit, min(LEAST_EXCESS * by_layer[layer_of(name)], MOST_EXCESS * usual)
                    )
                least_noise = match.noise * (1 - NOISE_ERROR / sqrt(match.size))
                if least_noise > limit and match.error > LEAST_DRIFT:
                    excess = f"{match.error:.0%} from the base's, more than its rounding explains"
                    yield DRIFTED.at(name, f"{name} is {excess}")


def _noises(matches: list[ModuleMatch], key: Callable[[str], str]) -> dict[str, list[float]]:
    noises = defaultdict(list)
    for match in matches:
        noises[key(match.pair.name)].append(match.noise)
    return noises


def _noise_limit(noises: list[float], usual: float, encoding: Encoding) -> float:
    """Plain rounding leaves the same noise everywhere. GPTQ's varies from module to module."""
    if len(noises) < FEWEST_PEERS:
        return MOST_EXCESS * usual
    low, middle, high = np.quantile(noises, [0.25, 0.5, 0.7]).tolist()
    has_steps = encoding.weights and encoding.weights.type == "int"
    is_plain = middle < PLAIN_STEPS if has_steps else high < PLAIN_SPREAD * low
    return float(middle * (LEAST_EXCESS if is_plain else MOST_EXCESS))


def _is_lossy(encoding: Encoding) -> bool:
    return bool(encoding.weights or encoding.sparsity)
