"""The same integers in wider codes."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from repack.arrays import Array
from repack.formats.bits import pack
from repack.formats.weight import Weight
from repack.rewrite.transforms.view import View


class Widened(View):
    def __init__(self, source: Weight, bits: int, symmetric: bool) -> None:
        scheme = replace(source.spec.scheme, bits=bits, symmetric=symmetric)
        encoding = replace(source.spec.encoding, weights=scheme)
        super().__init__(source, replace(source.spec, encoding=encoding))
        self._shift = np.uint8(scheme.midpoint - source.spec.midpoint)

    def words(self, rows: slice, columns: slice) -> Array:
        return pack(self.source.codes(rows, columns) + self._shift, self.bits)

    @property
    def has_output_words(self) -> bool:
        return False

    @cached_property
    def zero_points(self) -> Array | None:
        zeros = self.source.zero_points
        return None if zeros is None else zeros + self._shift
