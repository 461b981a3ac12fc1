"""Finds the cheapest choices that every target accepts, by following the engine's cures."""

import heapq
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from math import gcd

from repack.engines.problem import Problem
from repack.engines.target import Target
from repack.errors import UnsupportedError
from repack.formats.methods.compressed_tensors import CompressedTensors
from repack.formats.spec import round_up
from repack.model import needs
from repack.model.resize import side_maps
from repack.rewrite.planner.choices import Choices, apply_need
from repack.rewrite.planner.draft import Draft, make_draft
from repack.rewrite.planner.growth import DeadEndError, wider
from repack.rewrite.planner.source_index import SourceIndex
from repack.rewrite.planner.steps import lossy_steps
from repack.rewrite.transforms.pad import MixedScalesError

MOST_DRAFTS = 600
WIDTH_STEP, TRIED_WIDTHS = 128, 8
FINER_GROUPS = (64, 32, 16)
KV_CACHE_WEIGHT = 0.1  # a KV cache twice as large counts as 10% more weights

Cost = tuple[float, bool, float]


@dataclass
class Search:
    source_index: SourceIndex
    targets: Sequence[Target]
    method_is_fixed: bool
    """The user chose the format."""

    closest: Draft | None = None
    """Of the drafts that fail, the one with the fewest errors."""

    dead_ends: list[str] = field(default_factory=list)
    _queue: list[tuple[Cost, int, Draft]] = field(default_factory=list)
    _seen: set[Choices] = field(default_factory=set)

    def run(self, start: Choices) -> Draft | None:
        """The best draft that passes: the least lossy, then the fastest, then the smallest."""
        self._offer(start)
        if any(draft.errors for *_, draft in self._queue):
            self._offer_finer_groups(start)
        best: Draft | None = None
        while self._queue and len(self._seen) < MOST_DRAFTS:
            (loss, _, _), _, draft = heapq.heappop(self._queue)
            if best and (loss > _cost(best)[0] or not self._worth_speeding_up(best)):
                break
            if draft.errors:
                self._cure_first_error(draft)
                continue
            if best is None or _slowness(draft) < _slowness(best):
                best = draft
            if self._worth_speeding_up(draft):
                for problem, target in draft.warnings:
                    self._follow(draft, _cheap_cures(problem, draft), target)
        return best and self._trimmed(best)

    def _trimmed(self, best: Draft) -> Draft:
        """A cure names a width that is sure to work, and a narrower one may work as well."""
        architecture = self.source_index.architecture
        for key, width in sorted(best.choices.sizes):
            if architecture.model_class.padding.get(key) != "width":
                continue
            least = max(architecture.settings.get(key) + 1, width - TRIED_WIDTHS * WIDTH_STEP)
            widths = range(round_up(least, WIDTH_STEP), width, WIDTH_STEP)
            for narrower, size in product(widths, {best.choices.group_size, 0}):
                with suppress(DeadEndError, MixedScalesError, UnsupportedError):
                    sizes = wider(self.source_index, best.choices.sizes, key, narrower)
                    choices = replace(best.choices, sizes=sizes, group_size=size)
                    draft = make_draft(self.source_index, choices, self.targets)
                    if _cost(draft) < _cost(best) and _is_as_sound(draft, best):
                        best = draft
        return best

    def _offer_finer_groups(self, start: Choices) -> None:
        """With them less padding will do, though alone they may cure nothing."""
        schemes = (spec.scheme for spec in self.source_index.quantized)
        sizes = {s.group_size for s in schemes if (s.type, s.strategy) == ("int", "group")}
        for size in FINER_GROUPS:
            if any(each > size and each % size == 0 for each in sizes):
                self._offer(replace(start, group_size=gcd(size, start.group_size)))

    def _worth_speeding_up(self, draft: Draft) -> bool:
        """Only a plan that has to reshape anyway picks its shapes for speed."""
        choices = draft.choices
        reshapes = choices.group_size or choices.sizes
        return bool(reshapes) and any(_slowness(draft))

    def _cure_first_error(self, draft: Draft) -> None:
        errors = draft.errors
        if self.closest is None or len(errors) < len(self.closest.errors):
            self.closest = draft
        self._state_activations(draft)
        for problem, target in errors:
            known = len(self._seen)
            self._follow(draft, problem.cures, target)
            if len(self._seen) > known:
                return

    def _state_activations(self, draft: Draft) -> None:
        """Other kernels take a weight with the activations that its own method is served with."""
        method, kinds = self.source_index.model.method, self.source_index.kinds.values()
        may_convert = draft.choices.method == CompressedTensors.name or not self.method_is_fixed
        if may_convert and any(method.served_activations(m.declared) for m, *_ in kinds):
            converted = replace(draft.choices, method=CompressedTensors.name, converted=True)
            self._offer(replace(converted, states_activations=True), draft)

    def _follow(self, draft: Draft, cures: Iterable[needs.Need], target: Target) -> None:
        for cure in cures:
            try:
                for choices in apply_need(cure, draft.choices, self.source_index, target):
                    if choices.method == draft.choices.method or not self.method_is_fixed:
                        self._offer(choices, draft)
            except DeadEndError as reason:
                self.dead_ends.append(str(reason))

    def _offer(self, choices: Choices, parent: Draft | None = None) -> None:
        if choices in self._seen:
            return
        self._seen.add(choices)
        try:
            draft = make_draft(self.source_index, choices, self.targets)
        except MixedScalesError:
            self._split_groups_at_padding(choices, parent)
        except UnsupportedError as reason:
            if self.method_is_fixed or choices.method == CompressedTensors.name:
                self.dead_ends.append(f"{reason}.")
            else:
                self._offer(replace(choices, method=CompressedTensors.name, converted=True), parent)
        else:
            is_same = parent and (draft.specs, draft.model.config) == (
                parent.specs,
                parent.model.config,
            )
            if not is_same:
                heapq.heappush(self._queue, (_cost(draft), len(self._seen), draft))

    def _split_groups_at_padding(self, choices: Choices, parent: Draft | None) -> None:
        architecture, edges = self.source_index.architecture, []
        for slot in (m.slot for m, *_ in self.source_index.kinds.values() if m.slot):
            for side in side_maps(architecture, choices.sizes, slot) or ():
                edges += [place for start, source, _ in side.runs for place in (start, source)]
        groups = (spec.scheme.group_size for spec in self.source_index.quantized)
        size = gcd(*edges, *groups, choices.group_size)
        if size == choices.group_size:
            self.dead_ends.append(
                "The padding would cut through scale groups that cannot be split."
            )
        self._offer(replace(choices, group_size=size), parent)


def _cost(draft: Draft) -> Cost:
    """Each part only grows as choices are added, so the first draft to pass is the cheapest."""
    choices = draft.choices
    loss = len(lossy_steps(draft)) + 10 * choices.is_all_dense + 0.5 * choices.states_activations
    changes_format = choices.method != draft.source_index.model.method.name
    return loss, changes_format, draft.growth + KV_CACHE_WEIGHT * draft.kv_growth


def _slowness(draft: Draft) -> tuple[int, int]:
    curable = [warning for warning, _ in draft.warnings if _cheap_cures(warning, draft)]
    return sum(prediction.slow for prediction in draft.predictions), len(curable)


def _is_as_sound(draft: Draft, other: Draft) -> bool:
    unknown, before = (sum(p.verdict != "pass" for p in d.predictions) for d in (draft, other))
    return not draft.errors and unknown <= before and _slowness(draft) <= _slowness(other)


def _cheap_cures(problem: Problem, draft: Draft) -> list[needs.Need]:
    """Wider MLPs and finer groups. More heads cost too much to be worth a faster kernel."""
    counts_heads = draft.source_index.architecture.axes.counts_heads
    return [
        cure
        for cure in problem.cures
        if isinstance(cure, needs.Regroup)
        or (isinstance(cure, needs.Align) and not counts_heads(cure.key))
    ]
