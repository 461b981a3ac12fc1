"""Tells damage from what was done to the whole model on purpose: rotation, or more training."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import median

import numpy as np

from repack.arrays import Array
from repack.checkpoint.receipts import has_lossy_step
from repack.engines.problem import SUSPICIOUS, WRONG_NUMBERS, Problem, merge
from repack.model.model import Model
from repack.validate.modules import readers_of
from repack.validate.samples.drift import (
    FEW,
    in_noisy_layers,
    noisier_than_peers,
    rounded_from_other_weights,
)
from repack.validate.samples.layer import CAST_ERROR, LayerMatch
from repack.validate.samples.match import ModuleMatch
from repack.validate.samples.pairs import VectorPair
from repack.validate.samples.reordering import is_mispacked
from repack.validate.samples.result import Reason
from repack.validate.samples.sample import relative_error
from repack.validate.samples.sampling import Sampling
from repack.wording import layer_of, listing, name_pattern

SAME_SIGNS = 0.85
"""This share of equal signs shows which of the base's modules a misplaced one is."""

MOST_SEARCHES = 256
MOST_LAYERS = 16

VECTOR_DRIFT = 0.01
VECTOR_DAMAGE = 0.1
TRAINING_DRIFT = 0.2
"""These three are relative errors."""

ZEROED = Problem(WRONG_NUMBERS, "The base has weights there.", code="zeroed-module")
MISPLACED = Problem(WRONG_NUMBERS, "Modules were swapped or repeated.", code="misplaced-module")
FOREIGN = Problem(WRONG_NUMBERS, "No rounding explains that.", code="foreign-module")
MISPACKED = replace(
    FOREIGN,
    message="The base's weights are there, in another order or sign within each word of codes. "
    "They were packed otherwise than the config says.",
)
RESCALED = Problem(WRONG_NUMBERS, "No norm or neighbour makes up for it.", code="rescaled-module")
OFFSET_NORM = Problem(
    WRONG_NUMBERS,
    "The norm multiplies by one plus its weight, so the factor does not cancel.",
    code="smoothed-offset-norm",
)
DRIFTED = Problem(SUSPICIOUS, "It may come from another training run.", code="drifted-module")
OTHER_RUN = Problem(
    WRONG_NUMBERS,
    "Other layers hold the base's very weights, so it comes from another training run.",
    code="drifted-module",
)
OTHER_BASE = Problem(
    SUSPICIOUS,
    "The weights are unrelated to the base's, and are no rotation of them.",
    code="wrong-base",
)
SWAPPED = replace(
    OTHER_BASE,
    message="The base is quantized and this model is not, so the two may have been swapped.",
)


class Diagnosis:
    def __init__(
        self,
        model: Model,
        layers: Sequence[LayerMatch],
        vectors: Sequence[VectorPair],
        sampling: Sampling,
    ) -> None:
        self._model, self._layers, self._all_vectors = model, layers, vectors
        self._sampling = sampling
        self._all = [match for layer in layers for match in layer.modules]
        self._outer = [match for match in self._all if match.pair.is_outside_layers]
        self._was_rounded_again = has_lossy_step(model.checkpoint.store)
        self._is_smoothed = any(layer.is_smoothed for layer in layers)
        self._vectors = self._vector_errors(with_smoothed=not self._is_smoothed)
        self._origins: dict[ModuleMatch, str | None] = {}
        self.set_aside = self._incomparable_modules()
        self._aside = {name for names in self.set_aside.values() for name in names}
        self.modules = [match for match in self._all if match.name not in self._aside]
        self.is_trained_further = bool(self.modules) and self._shows_training

    def problems(self) -> list[Problem]:
        judged = (
            match
            for match in self._all
            if match.name not in self._aside or (match.state == "zero" and not match.part)
        )
        found = list(map(self._module_problem, judged))
        if self.modules or not self._all:
            found += map(self._vector_problem, self._vectors)
        found += self._wrongly_smoothed_norms()
        if not self.is_trained_further:
            found += self._drifted_modules()
        if Reason.OTHER_BASE in self.set_aside:
            found.append(OTHER_BASE)
        elif self._is_base_the_copy():
            found.append(SWAPPED)
        problems = merge(filter(None, found))
        return [self._located(problem) for problem in problems]

    def _located(self, problem: Problem) -> Problem:
        """A report puts `*` for the numbers of layers, which matter if only some are at fault."""
        layers, message = set(map(layer_of, problem.modules)) - {""}, problem.message
        if 1 < len(layers) < len(self._by_layer) - 1:
            numbers = sorted({int(layer.split(".")[-2]) for layer in layers})
            message += f" See layers {listing(numbers, most=MOST_LAYERS)}."
        return replace(problem, message=message, readers=readers_of(self._model, problem.modules))

    def _vector_errors(self, *, with_smoothed: bool) -> dict[VectorPair, float]:
        errors: dict[VectorPair, float] = {}
        for layer in self._layers:
            errors |= layer.vectors | (layer.smoothed_norms if with_smoothed else {})
        for vector in errors if self._has_offset_norms else ():
            ours, theirs = vector.values
            if "norm" in vector.name and relative_error(ours + 1, theirs + 1) < CAST_ERROR:
                errors[vector] = 0  # quantizers add the one, round, and take it off again
        return errors

    @property
    def _has_offset_norms(self) -> bool:
        architecture = self._model.architecture
        return bool(architecture and architecture.has_offset_norms)

    @cached_property
    def _keeps_base_weights(self) -> bool:
        """Smoothing and a lossy `fix` both round other weights than the base's, and rightly."""
        return not (self._is_smoothed or self._was_rounded_again)

    def _incomparable_modules(self) -> dict[Reason, list[str]]:
        """Damage spares some modules, and the embedding tells what changed all of them."""
        if self._is_rotated:
            kinds = self._unrelated_kinds.values()
            return {Reason.ROTATED: [match.name for members in kinds for match in members]}
        unrelated = sum(match.state == "unrelated" for match in self._all) / max(len(self._all), 1)
        if unrelated > 1 - FEW and not any(match.is_related for match in self._outer):
            return {Reason.OTHER_BASE: [match.name for match in self._all]}
        if unrelated > FEW and self._shows_training:
            return {Reason.RETRAINED: [match.name for match in self._all]}
        if self._is_mispacked:
            return {}
        quantized = [m for m in self._all if m.pair.is_lossy and not m.pair.is_outside_layers]
        if quantized and all(name_pattern(m.name) in self._unrelated_kinds for m in quantized):
            return {Reason.UNEXPLAINED: [m.name for m in quantized]}
        return self._transformed_blocks()

    @cached_property
    def _is_rotated(self) -> bool:
        """By its config, or by its embedding together with modules that read it."""
        if self._model.method.is_rotated:
            return True
        is_embedding_rotated = any(m.is_rotated and not m.pair.is_lossy for m in self._outer)
        return is_embedding_rotated and any(".*." in kind for kind in self._unrelated_kinds)

    @cached_property
    def _shows_training(self) -> bool:
        """Whether most of what no quantizer touches has moved: a little, or with the embedding."""
        floats = [m for m in self._all if m.pair.is_float and m.state != "unrelated"]
        untouched = [] if self._was_rounded_again else floats
        errors = [*self._vectors.values(), *(match.error for match in untouched)]
        moved = [error for error in errors if error > CAST_ERROR / 2]
        if self._is_rotated or 2 * len(moved) <= len(errors):
            return False
        outer = [match.error for match in floats if match.pair.is_outside_layers]
        return median(moved) < TRAINING_DRIFT or min(outer, default=0) > CAST_ERROR

    def _is_base_the_copy(self) -> bool:
        """Floats that were decoded from a quantized base have no such error."""
        errors = [match.error for match in self.modules if not match.pair.is_float]
        is_quantized = any(match.pair.is_lossy for match in self._all)
        return bool(errors) and not is_quantized and median(errors) > CAST_ERROR

    def _transformed_blocks(self) -> dict[Reason, list[str]]:
        """A block's output may change together with what feeds it, in every layer.

        A rotation of each head takes v and o, and spares q and k. An MLP can only be reordered,
        which a folder would have shown.
        """
        blocks: dict[str, dict[str, ModuleMatch]] = defaultdict(dict)
        for match in self._all:
            blocks[name_pattern(match.pair.block)][name_pattern(match.name)] = match
        aside: dict[Reason, list[str]] = defaultdict(list)
        for kinds in blocks.values():
            changed = list(filter(None, map(self._unrelated_kinds.get, kinds)))
            names = [match.name for members in changed for match in members]
            samples = [members[0] for members in changed]
            spares_some = len(changed) < len(kinds) or any(match.part for match in samples)
            if len(changed) > 1 and spares_some and any(m.pair.ends_attention for m in samples):
                aside[Reason.ROTATED] += names
            elif (
                len(changed) > 1
                and self._sampling.ours_is_remote
                and any(m.pair.ends_mlp for m in samples)
            ):
                aside[Reason.REORDERED] += names
        return aside

    @cached_property
    def _unrelated_kinds(self) -> dict[str, list[ModuleMatch]]:
        """The kinds of module that are unrelated in nearly every layer, and not just misplaced."""
        kinds: dict[str, list[ModuleMatch]] = defaultdict(list)
        for match in self._all:
            kinds[name_pattern(match.name)].append(match)

        def are_unrelated(members: list[ModuleMatch]) -> bool:
            unrelated = [match for match in members if match.state == "unrelated"]
            return len(unrelated) > (1 - FEW) * len(members) and not self._origin(unrelated[0])

        return {kind: members for kind, members in kinds.items() if are_unrelated(members)}

    @cached_property
    def _is_mispacked(self) -> bool:
        """Whether a whole kind of module is unrelated only because of how its codes are packed."""
        pairs = (members[0].pair for members in self._unrelated_kinds.values())
        return any(is_mispacked(pair, self._sampling) for pair in pairs if pair.is_lossy)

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
        name, where = match.name, f" in {match.part}" if match.part else ""
        if match.state == "zero":
            return ZEROED.at(name, f"{name} is zero{where}")
        if match.state == "unrelated":
            if not match.part and (origin := self._origin(match)):
                return MISPLACED.at(name, f"{name} holds the base's {origin}")
            if match.part and self.is_trained_further:
                return None
            kind = MISPACKED if self._is_mispacked else FOREIGN
            return kind.at(name, f"{name} is unrelated to the base's{where}")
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
        if self._is_rotated and self._may_be_folded(vector):
            return None
        if not ours.any():
            return ZEROED.at(name, f"{name} is zero")
        for other in self._all_vectors:
            values = other.values[1]
            if values.shape == ours.shape and relative_error(ours, values) < CAST_ERROR:
                return MISPLACED.at(name, f"{name} holds the base's {other.name}")
        if self.is_trained_further or self._may_be_folded(vector):
            return None
        gain = float(ours @ theirs / (theirs @ theirs)) if theirs.any() else 0
        if gain and relative_error(ours, gain * theirs) < VECTOR_DRIFT:
            return RESCALED.at(name, f"{name} is {gain:.3g} times the base's")
        peers = [e for v, e in self._vectors.items() if name_pattern(v.name) == name_pattern(name)]
        stands_out = self._keeps_base_weights and median(peers) < CAST_ERROR
        kind = FOREIGN if error > VECTOR_DAMAGE else OTHER_RUN if stands_out else DRIFTED
        return kind.at(name, f"{name} differs from the base's by {error:.0%}")

    def _may_be_folded(self, vector: VectorPair) -> bool:
        """Whether a module that could have taken over its factors cannot be compared."""
        layer, width = layer_of(vector.name), len(vector.values[0])
        neighbours = self._by_layer.get(layer, ())
        return not neighbours or any(
            not match.is_related and width in match.pair.shape for match in neighbours
        )

    @cached_property
    def _by_layer(self) -> dict[str, list[ModuleMatch]]:
        members = (layer.modules for layer in self._layers if layer.modules)
        return {layer_of(modules[0].name): modules for modules in members}

    def _wrongly_smoothed_norms(self) -> Iterator[Problem]:
        if self._has_offset_norms and self._is_smoothed:
            for name in (name for layer in self._layers for name in layer.plain_smoothed_norms):
                if self._model.naming.is_text(name) and name.endswith("layernorm.weight"):
                    yield OFFSET_NORM.at(name, f"{name} was divided by a smoothing factor")

    def _drifted_modules(self) -> Iterator[Problem]:
        matches = [match for match in self.modules if match.state == "matches"]
        if self._was_rounded_again:  # floats may have been decoded from codes
            matches = [match for match in matches if match.pair.is_lossy]
        errors = self._vector_errors(with_smoothed=True)
        moved = {layer_of(vector.name) for vector, error in errors.items() if error > CAST_ERROR}
        noisy = list(noisier_than_peers(matches, moved))
        certain = in_noisy_layers(noisy, matches, moved)
        if self._keeps_base_weights:
            certain += rounded_from_other_weights(matches, moved)
        for match in dict.fromkeys([*certain, *noisy]):
            if match in certain:
                yield OTHER_RUN.at(match.name, f"{match.name} is no rounding of the base's")
            else:
                excess = f"{match.error:.0%} from the base's, more than its rounding explains"
                yield DRIFTED.at(match.name, f"{match.name} is {excess}")
