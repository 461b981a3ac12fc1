"""A model as its config describes it: its tensors, its sizes, and what other sizes would give."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from repack.model.axes import Axes, Layout
from repack.model.catalog import ConfigFormulas, ModelClass
from repack.model.inventory import Inventory
from repack.model.names import Naming
from repack.model.settings import Settings, keys_of, with_settings
from repack.model.slots import Blueprint, Slot

Sizes = frozenset[tuple[str, int]]
"""New values for settings, by their dotted paths."""

_NORM = re.compile(r"norm\w*\.weight$", re.IGNORECASE)


@dataclass(frozen=True)
class Architecture:
    inventory: Inventory
    naming: Naming = field(default_factory=Naming)
    tied: bool = False
    generates: bool = True
    """It predicts tokens. An embedding or reward model has no head, or one of its own."""

    @classmethod
    def unknown(cls, config: dict[str, object]) -> "Architecture":
        """One that calls for no tensor, for work that needs no geometry."""
        model_type = str(config.get("model_type"))
        settings = Settings(config, ConfigFormulas(model_type, {}))
        return cls(Inventory(ModelClass(model_type, [], []), settings))

    @property
    def model_class(self) -> ModelClass:
        return self.inventory.model_class

    @property
    def settings(self) -> Settings:
        return self.inventory.settings

    @property
    def text(self) -> Settings:
        """The settings of the text model, which a wrapper keeps in `text_config`."""
        return self.settings.text

    @property
    def model_type(self) -> str:
        return self.text.formulas.model_type

    @property
    def matrices(self) -> dict[str, Slot]:
        return self.inventory.matrices

    @property
    def vectors(self) -> dict[str, Slot]:
        return self.inventory.vectors

    @property
    def stores_head(self) -> bool:
        return self.generates and not self.tied

    def size(self, key: str) -> int:
        """A whole number of the text model's, or 0 if it has none by that name."""
        value = self.text.get(key)
        return value if type(value) is int else 0

    @cached_property
    def layers(self) -> int:
        return self.size("num_hidden_layers")

    @cached_property
    def experts(self) -> int:
        return max((blueprint.experts for blueprint in self.inventory.blueprints), default=0)

    @cached_property
    def has_latent_attention(self) -> bool:
        return any(blueprint.role == "kv_b" for blueprint in self.inventory.blueprints)

    @cached_property
    def has_offset_norms(self) -> bool:
        """Whether a norm multiplies by one plus its weight, or it is not known that it does not."""
        vectors = (b.spec for b in self.inventory.blueprints if b.is_text and not b.spec.kind)
        return any(spec.holds == "floats" and _NORM.search(spec.name) for spec in vectors)

    @cached_property
    def bias_flags(self) -> list[str]:
        """The settings that decide which modules have a bias."""
        groups = (g for g in self.model_class.groups if g.name.endswith(".bias"))
        keys = (key for group in groups for _, formula in group.scope for key in keys_of(formula))
        return [key for key in dict.fromkeys(keys) if "bias" in key]

    @cached_property
    def axes(self) -> Axes:
        return Axes(self.model_class, self.settings)

    def layout(self, slot: Slot) -> Layout:
        """The axes that a tensor's sides run along."""
        blueprint = slot.blueprint
        sides = self.axes.sides(blueprint, self._blocks[blueprint.block])
        return Layout(sides, self.axes.heads(blueprint.layer))

    def resized(self, sizes: Sizes) -> "Architecture":
        """The same kinds of tensor under a config with other sizes. See `slot_like`."""
        if sizes and sizes not in self._resized:
            settings = self.settings.reading(with_settings(self.settings, dict(sorted(sizes))))
            inventory = Inventory(self.model_class, settings, text_prefix=self.naming.text)
            for blueprint in self.inventory.blueprints:
                inventory.blueprint(blueprint.spec, blueprint.indices)
            self._resized[sizes] = resized = replace(self, inventory=inventory)
            inventory.vectors = {name: resized.slot_like(s) for name, s in self._sample_vectors}
        return self._resized[sizes] if sizes else self

    def slot_like(self, slot: Slot) -> Slot:
        """The slot in this architecture that stands for one in a differently sized one."""
        old = slot.blueprint
        return slot._replace(blueprint=self.inventory.blueprint(old.spec, old.indices))

    def config_refusals(self) -> Iterator[str]:
        """What transformers' config classes raise for these settings."""
        return self.settings.refusals()

    def model_refusals(self) -> Iterator[str]:
        """What its model class raises for them."""
        return self.settings.raised(self.model_class.refusals)

    @cached_property
    def _sample_vectors(self) -> list[tuple[str, Slot]]:
        """One vector of each kind, as the planner resizes hundreds of times."""
        return [*{slot.blueprint: (name, slot) for name, slot in self.vectors.items()}.values()]

    @cached_property
    def _resized(self) -> dict[Sizes, "Architecture"]:
        return {}

    @cached_property
    def _blocks(self) -> dict[str, list[Blueprint]]:
        blocks = defaultdict(list)
        for blueprint in self.inventory.blueprints:
            blocks[blueprint.block].append(blueprint)
        return blocks
