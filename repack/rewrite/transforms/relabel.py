"""The same codes under another format's name, with scales that multiply."""

from dataclasses import replace
from functools import cached_property

from repack.arrays import Array
from repack.checkpoint.tensor import numpy_dtype
from repack.formats.reading import FORMATS
from repack.formats.spec import Encoding, Quirk
from repack.formats.weight import Weight
from repack.rewrite.transforms.view import View


class Relabelled(View):
    def __init__(self, source: Weight, encoding: Encoding) -> None:
        self._inverts = Quirk.DIVIDING_SCALES in source.spec.encoding.quirks
        dtype = "F32" if self._inverts else source.spec.dtype
        if encoding.weights:
            dtype = FORMATS[encoding.format].dtype_for_scales(dtype)
        super().__init__(source, replace(source.spec, encoding=encoding, dtype=dtype))

    @cached_property
    def scales(self) -> Array:
        scales = self.source.factors if self._inverts else self.source.scales
        return scales.astype(numpy_dtype(self.spec.dtype), copy=False)
