"""The base of every transform: a weight that passes on whatever it does not change."""

from collections.abc import Mapping
from functools import cached_property

from repack.arrays import Array
from repack.checkpoint.tensor import Values
from repack.formats.spec import WeightSpec
from repack.formats.weight import Weight


class View(Weight):
    def __init__(self, source: Weight, spec: WeightSpec) -> None:
        self.source = source
        self.spec = spec
        self.column_major = source.column_major

    def words(self, rows: slice, columns: slice) -> Array:
        return self.source.words(rows, columns)

    @property
    def has_output_words(self) -> bool:
        return self.source.has_output_words

    def output_words(self, rows: slice, columns: slice) -> Array:
        return self.source.output_words(rows, columns)

    @cached_property
    def scales(self) -> Array:
        return self.regrid(self.source.scales)

    @cached_property
    def zero_points(self) -> Array | None:
        zeros = self.source.zero_points
        return None if zeros is None else self.regrid(zeros)

    @cached_property
    def group_index(self) -> Array | None:
        return self.source.group_index

    @cached_property
    def companions(self) -> Mapping[str, Values]:
        return self.source.companions

    def regrid(self, grid: Array) -> Array:
        """The source's scales or zero points, laid out for this view."""
        return grid
