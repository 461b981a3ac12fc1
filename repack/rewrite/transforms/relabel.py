"""The same codes under another format's name, with scales that multiply."""

from dataclasses import replace

import numpy as np

from repack.caching import cached_property
from repack.checkpoint.tensor import Array
from repack.formats.spec import Encoding, Quirk
from repack.formats.weight import Weight
from repack.rewrite.transforms.view import View


class Relabelled(View):
    def __init__(self, source: Weight, encoding: Encoding) -> None:
        self.inverts = Quirk.DIVIDING_SCALES in source.spec.encoding.quirks
        dtype = "F32" if self.inverts else source.spec.dtype
        super().__init__(source, replace(source.spec, encoding=encoding, dtype=dtype))

    @cached_property
    def scales(self) -> Array:
        scales = self.source.scales
        return np.reciprocal(scales.astype(np.float32)) if self.inverts else scales
