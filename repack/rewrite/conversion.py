"""Changes how one weight is encoded. It knows nothing of the model around it."""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import gcd

from repack.formats.methods.detect import METHODS
from repack.formats.spec import DENSE, Encoding, Scheme
from repack.formats.weight import Weight
from repack.rewrite.transforms.regroup import Regrouped
from repack.rewrite.transforms.relabel import Relabelled
from repack.rewrite.transforms.rounding import Densified, Requantized
from repack.rewrite.transforms.widen import Widened


@dataclass(frozen=True)
class Conversion:
    method: str
    converted: bool = False
    """The weight takes the method's usual format, even if it is in another of the method's."""

    group_size: int = 0
    """The most inputs that one scale may cover, or 0 to keep the groups."""

    channel_scales: bool = False
    ordered: bool = False
    requantize: bool = False
    dense_dtype: str | None = None
    shared_scheme: Scheme | None = None
    """What it has to agree on with the modules that it is fused to: see `common_scheme`."""

    activations: Scheme | None = None
    """For a weight that states none."""

    def apply(self, weight: Weight) -> Weight:
        """This is `weight` itself if nothing changes."""
        if weight.spec.encoding.weights and self.dense_dtype:
            return Densified(weight, self.dense_dtype)
        if weight.spec.encoding.weights and self.requantize:
            weight = Requantized(weight)
        elif self.shared_scheme:
            weight = Widened(weight, self.shared_scheme.bits, self.shared_scheme.symmetric)
            weight = Regrouped(weight, self.shared_scheme)
        encoding, scheme = self._changes(weight.spec.encoding)
        weight = Relabelled(weight, encoding) if encoding else weight
        return Regrouped(weight, scheme) if scheme else weight

    @lru_cache(maxsize=64)  # noqa: B019 (thousands of experts ask alike)
    def _changes(self, before: Encoding) -> tuple[Encoding | None, Scheme | None]:
        """The new label, and then the new groups. Each is None if it stays as it is."""
        after = self._label(before)
        scheme = after.weights and self._regroup(after)
        return None if after == before else after, None if scheme == after.weights else scheme

    def _label(self, encoding: Encoding) -> Encoding:
        if encoding.weights is None:
            return DENSE
        if self.ordered:
            encoding = replace(encoding, weights=replace(encoding.weights, act_order=False))
        if self.activations:
            encoding = replace(encoding, activations=self.activations)
        return METHODS[self.method].stored_as(encoding, converted=self.converted)

    def _regroup(self, encoding: Encoding) -> Scheme:
        scheme = encoding.weights
        assert scheme
        has_no_tensor_scales = scheme.type == "int" and encoding.format in ("gptq", "awq")
        if scheme.strategy == "tensor" and (self.channel_scales or has_no_tensor_scales):
            scheme = scheme.regrouped("channel")
        if not self.group_size or scheme.act_order:
            return scheme
        size = gcd(self.group_size, scheme.group_size)
        if scheme.strategy == "block":
            return scheme.regrouped("block", size, gcd(size, scheme.block_rows))
        is_w8a8 = encoding.format == "int-quantized"
        return scheme.regrouped("group", size) if scheme.type == "int" and not is_w8a8 else scheme


def common_scheme(encodings: list[Encoding]) -> Scheme | None:
    """The narrowest scheme that holds all of these exactly, if they differ and there is one."""
    schemes = {encoding.weights for encoding in encodings}
    integers = [
        s for s in schemes if s and s.type == "int" and not s.act_order and s.block_rows == 1
    ]
    if len(integers) != len(schemes) or len(schemes) == 1:
        return None
    if len({encoding.activations for encoding in encodings}) > 1:
        return None
    size = gcd(*(scheme.group_size for scheme in integers))
    bits, symmetric = max(s.bits for s in integers), all(s.symmetric for s in integers)
    return Scheme("int", bits, "group" if size else "channel", size, symmetric=symmetric)
