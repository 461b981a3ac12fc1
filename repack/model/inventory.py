"""The tensors that a config calls for, under the names that a checkpoint uses."""

from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from repack import limits
from repack.checkpoint.checkpoint import CONFIG
from repack.errors import CheckpointError
from repack.model.catalog import TOWER_ALIGNMENT, TOWER_WIDTHS, Group, ModelClass, TensorSpec
from repack.model.names import StoredNames
from repack.model.settings import Settings
from repack.model.slots import Blueprint, Indices, Slot, spell

Form = tuple[TensorSpec, ...]


MANY_MODULES = 40_000
_FATES = ("loaded", "unseen", "skipped", "refused")


@dataclass
class Inventory:
    model_class: ModelClass
    settings: Settings
    stored: StoredNames = field(default_factory=StoredNames)
    text_prefix: str = ""
    wants_prefix: bool = False
    """Names that lack the text model's prefix are to be corrected, though some loaders add it."""

    matrices: dict[str, Slot] = field(default_factory=dict)
    """By module name, in the model's order. A tied head is included."""

    vectors: dict[str, Slot] = field(default_factory=dict)
    """Every tensor that is no matrix, by name: norms, biases, convolutions and so on."""

    renamed: dict[str, str] = field(default_factory=dict)
    """The right name of each module, stack or tensor that is stored under a wrong one."""

    _blueprints: dict[Hashable, Blueprint] = field(default_factory=dict)

    @property
    def blueprints(self) -> Collection[Blueprint]:
        return self._blueprints.values()

    @property
    def engine_prefixes(self) -> list[str]:
        """What vLLM has in place of the text model's prefix."""
        placements = (each.spec.placement for each in self.blueprints if each.role == "embedding")
        return ["".join(each.layer.rpartition(".")[:2]) for each in placements if each][:1]

    def take_stock(self, draft_prefixes: Iterable[str] = (), *, may_abridge: bool = False) -> None:
        """`draft_prefixes` say where layers of multi-token prediction may be, as `mtp.layers.0.`.

        Where it may, one expert of each layer stands for all those of a very large model.
        """
        rounds = [
            (group, list(self.settings.rounds(group.scope))) for group in self.model_class.groups
        ]
        listed = [entry for group, each in rounds for entry in self._list(group, each)]
        total = sum(max(slot.blueprint.experts, 1) for _, slot in listed)
        is_abridged = may_abridge and total > MANY_MODULES
        if total > limits.MODULES and not is_abridged:
            raise CheckpointError(
                f"{CONFIG}: it has more modules than the limit of {limits.MODULES:,}"
            )
        listed.sort(key=lambda entry: _forward_order(entry[1]))
        layers = max((slot.layer or 0 for _, slot in listed), default=0) + 1
        for number, prefix in enumerate(draft_prefixes, layers):
            listed += (
                e for group, each in rounds for e in self._list_draft(group, each, prefix, number)
            )
        for name, slot in listed:
            names = self.matrices if slot.blueprint.spec.kind else self.vectors
            if "{e}" not in name:
                names[name] = slot
            else:
                start, _, end = name.partition("{e}")
                experts = range(slot.blueprint.experts)[: 1 if is_abridged else None]
                slot = slot._replace(copies=slot.blueprint.experts) if is_abridged else slot
                names |= {f"{start}{expert}{end}": slot for expert in experts}

    def _list(self, group: Group, rounds: list[Indices]) -> Iterator[tuple[str, Slot]]:
        forms = self._without_bare_names(group.forms) if self.wants_prefix else group.forms
        loaded = [form for form in forms if rank(form) == rank(forms[0])]
        loaded.sort(key=lambda form: not self.stored and form[0].name.endswith(".{e}"))
        usual = next((f for f in loaded if self._has_text_prefix(f[0].name)), loaded[0])
        for indices in rounds:
            found = self._stored_form((usual, *forms), indices, loaded[0]) if self.stored else None
            if group.is_tied and not found:
                continue
            usual = found or usual
            for spec in usual:
                yield spell(spec.name, indices), Slot(self.blueprint(spec, indices), indices)

    def _without_bare_names(self, forms: tuple[Form, ...]) -> tuple[Form, ...]:
        names = {form[0].name for form in forms}
        return tuple(form for form in forms if self.text_prefix + form[0].name not in names)

    def _has_text_prefix(self, name: str) -> bool:
        prefixes = (each for each in self.model_class.text_prefixes if name.startswith(each))
        return max(prefixes, key=len, default=None) == self.text_prefix

    def _stored_form(self, forms: tuple[Form, ...], indices: Indices, best: Form) -> Form | None:
        """The form that the checkpoint has, or the one that it must be renamed to."""
        for form in forms:
            is_stored = all(name in self.stored for name in _stored_names(form, indices))
            if is_stored and rank(form) == rank(best):
                return form
        finds = ((f, [*map(self.stored.find, _stored_names(f, indices))]) for f in forms)
        form, found = max(finds, key=lambda each: sum(map(bool, each[1])) / len(each[1]))
        if not any(found):
            return None
        right = next(
            (f for f in (form, *forms) if rank(f) == rank(best) and _are_alike(f, form)), form
        )
        for stored, name, spec in zip(found, _stored_names(right, indices), right, strict=True):
            if stored is None or stored == name:
                continue
            self.renamed[stored] = name
            if ".{e}." in spec.name:
                experts = range(self.blueprint(spec, indices).experts)
                self.renamed |= {_of_expert(stored, e): _of_expert(name, e) for e in experts}
        return right

    def _list_draft(
        self, group: Group, rounds: list[Indices], prefix: str, number: int
    ) -> Iterator[tuple[str, Slot]]:
        for form in group.forms if rounds else ():
            tails = [spec.name.partition("layers.{i}.")[2] for spec in form]
            first = prefix + tails[0].removesuffix(".{e}").replace("{e}", "0")
            if tails[0] and self.is_text(form[0]) and first in self.stored:
                for spec, tail in zip(form, tails, strict=True):
                    yield prefix + tail, Slot(self.blueprint(spec, rounds[-1]), (number,), True)
                return

    def _aliases(self, spec: TensorSpec) -> dict[str, bool]:
        group, own, position = self._places[spec]
        alike = (form[position] for form in group.forms if _are_alike(form, own))
        layer = spec.placement and spec.placement.layer
        heeded = {s.name: s.ignorable and (s.fate == "loaded" or s.name == layer) for s in alike}
        if spec.placement and not (spec.placement.members and spec.ignorable) and not spec.experts:
            heeded.setdefault(spec.placement.layer, True)
        # A text model that is saved alone has no prefix, which no loaded model goes without.
        prefixes = tuple(filter(None, self.model_class.text_prefixes)) if self.is_text(spec) else ()
        del heeded[spec.name]
        return {name: each for name, each in heeded.items() if name.startswith(prefixes or "")}

    @cached_property
    def _places(self) -> dict[TensorSpec, tuple[Group, Form, int]]:
        forms = ((group, form) for group in self.model_class.groups for form in group.forms)
        return {s: (group, form, n) for group, form in forms for n, s in enumerate(form)}

    @cached_property
    def _is_aligned(self) -> bool:
        widths = map(self.settings.get, TOWER_WIDTHS)
        return not any(type(width) is int and width % TOWER_ALIGNMENT for width in widths)

    def is_text(self, spec: TensorSpec) -> bool:
        return spec.name.startswith(self._text_starts)

    @cached_property
    def _text_starts(self) -> tuple[str, ...]:
        """Wrappers such as Qwen2-VL's keep their tower beside a text model that has no prefix."""
        if "text_config" not in self.model_class.sub_types:
            return ("",)
        own = max(self.model_class.text_prefixes, key=len)
        names = (spec.name for g in self.model_class.groups for form in g.forms for spec in form)
        stems = {name.removeprefix(own).partition(".")[0] for name in names if name.startswith(own)}
        return tuple(prefix + stem for prefix in self.model_class.text_prefixes for stem in stems)

    def blueprint(self, spec: TensorSpec, indices: Indices) -> Blueprint:
        count = self.settings.count
        most = limits.WIDTH if spec.kind and spec.kind != "Embedding" else limits.ROWS
        shape = None if spec.shape is None else tuple(count(f, indices, most) for f in spec.shape)
        parts = spec.placement.parts if spec.placement else ()
        key = spec, shape, *(count(part.heads, indices) for part in parts if part.heads)
        if (blueprint := self._blueprints.get(key)) is None:
            experts = count(spec.experts, indices, limits.MODULES) if spec.experts else 0
            is_text, aliases = self.is_text(spec), self._aliases(spec)
            blueprint = Blueprint(spec, indices, shape, experts, is_text, aliases, self._is_aligned)
            self._blueprints[key] = blueprint
        return blueprint


def rank(form: Form) -> int:
    """How badly vLLM takes a form: 0 if it loads all of it."""
    return max(_FATES.index(spec.fate) for spec in form)


def is_loaded(form: Form) -> bool:
    return all(spec.fate == "loaded" for spec in form)


def _are_alike(first: Form, second: Form) -> bool:
    """Whether a change of names turns one into the other."""

    def layout(form: Form) -> list[object]:
        return [(spec.shape, spec.name.endswith(".{e}")) for spec in form]

    return layout(first) == layout(second)


def _stored_names(form: Form, indices: Indices) -> list[str]:
    """The names to look for: a stack's own, and of experts stored one by one the first's."""
    return [spell(spec.name, indices).removesuffix(".{e}").replace("{e}", "0") for spec in form]


def _of_expert(name_of_first: str, expert: int) -> str:
    start, _, end = name_of_first.rpartition(".0.")
    return f"{start}.{expert}.{end}"


def _forward_order(slot: Slot) -> tuple[bool, bool, Indices]:
    return not slot.blueprint.is_text, slot.role == "head", slot.indices
