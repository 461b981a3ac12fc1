"""compressed-tensors' `marlin-24`: 2:4 sparse integers, shuffled into the kernel's tiles.

`weight_packed` holds the two kept codes of every four inputs. `meta` holds their positions, a
nibble to each block of four. One row of either covers 32 inputs of every output.
"""

from functools import cache, cached_property

from repack.arrays import Array, np
from repack.errors import CheckpointError
from repack.formats.bits import RUN, pack, unpack
from repack.formats.format import Format, Layout, Part, Parts, fit_scales, matrix_shape
from repack.formats.spec import Encoding, Matrix, Quirk, Scheme, WeightSpec, ceil_div, round_up

TILE_OUTPUTS = 64
TILE_KEPT = RUN // 2
SCALE_OF_OUTPUT = [0, 2, 4, 6, 1, 3, 5, 7]


class Marlin24(Format):
    name = "marlin-24"
    suffixes = ("weight_packed", "meta", "scale_packed")
    precedence = -1
    main = "weight_packed"
    scale = "scale_packed"

    @classmethod
    def claims(cls, parts: Parts, declared: Encoding) -> bool:
        return "meta" in parts or "scale_packed" in parts

    @classmethod
    def infer(cls, parts: Parts, declared: Encoding, expected: Matrix | None) -> WeightSpec:
        scheme = declared.weights or Scheme("int", 4, "channel")
        height, width = matrix_shape(parts["weight_packed"])
        rows = matrix_shape(parts["meta"])[1] // 2 if "meta" in parts else 2 * width // scheme.bits
        bits = 8 if width == 4 * rows else 4
        shape = round_up(rows, TILE_OUTPUTS), RUN * height
        scheme = Scheme("int", bits, scheme.strategy, scheme.group_size)
        known = declared.quirks if declared.format == cls.name else {Quirk.UNKNOWN_SCALE_ORDER}
        stored = parts["scale_packed"].shape[::-1] if "scale_packed" in parts else None
        scheme = fit_scales(Encoding(cls.name, scheme), shape, stored).weights or scheme
        quirks = frozenset(known if _is_permuted(scheme, shape) else ())
        return WeightSpec(shape, Encoding(cls.name, scheme, None, "2:4", quirks), "F16")

    @classmethod
    def layout(cls, spec: WeightSpec) -> Layout:
        rows, columns = spec.shape
        return {
            "weight_packed": Part("I32", (columns // RUN, rows * spec.scheme.bits // 2)),
            "meta": Part("I16", (columns // RUN, 2 * rows)),
            "scale_packed": Part("F16", (spec.grid[1], rows)),
        }

    def words(self, rows: slice, columns: slice) -> Array:
        kept = self.kept_codes(rows, columns).astype(np.uint32)
        positions = self.positions(rows, columns)
        # A block of four codes is one uint32: start from zeros and swap the kept two in.
        midpoint = self.spec.scheme.midpoint
        blocks = np.full(positions.shape, midpoint * 0x01010101, np.uint32)
        blocks ^= (kept[:, 0::2] ^ midpoint) << 8 * (positions & 3)
        blocks ^= (kept[:, 1::2] ^ midpoint) << 8 * (positions >> 2)
        return pack(blocks.view(np.uint8)[:, : columns.stop - columns.start], self.bits)

    def kept_codes(self, rows: slice, columns: slice) -> Array:
        """The stored codes in natural order, two for every four columns."""
        words = self._tiles("weight_packed", rows, columns)
        fields = unpack(words, self.bits, words.shape[1] * 32 // self.bits)
        return _untile(fields, _code_order(self.bits), rows)

    def positions(self, rows: slice, columns: slice) -> Array:
        """For each block of four: the first kept column in bits 0-1, the second in bits 2-3."""
        words = _untile(self._tiles("meta", rows, columns), _meta_order(), rows)
        return unpack(np.ascontiguousarray(words).view(np.uint32), 4, 4 * words.shape[1])

    @cached_property
    def scales(self) -> Array:
        stored = self.parts["scale_packed"].array()
        quirks = self.spec.encoding.quirks
        if Quirk.PLAIN_SCALE_ORDER in quirks or not _is_permuted(self.spec.scheme, self.spec.shape):
            return stored.T
        permuted = stored.reshape(-1, 8).take(SCALE_OF_OUTPUT, axis=1).reshape(stored.shape)
        if Quirk.UNKNOWN_SCALE_ORDER in quirks:
            raise CheckpointError(
                f"{self.module}: compressed-tensors permuted these scales only from 0.8.0, "
                "and the config does not say which version wrote them"
            )
        return permuted.T

    def _tiles(self, suffix: str, rows: slice, columns: slice) -> Array:
        stored = self.parts[suffix].array()
        width = stored.shape[1] * TILE_OUTPUTS // self.spec.shape[0]
        first, last = rows.start // TILE_OUTPUTS, ceil_div(rows.stop, TILE_OUTPUTS)
        runs = slice(columns.start // RUN, ceil_div(columns.stop, RUN))
        return stored[runs, first * width : last * width]


def _is_permuted(scheme: Scheme, shape: Matrix) -> bool:
    """The writer compares the group size with the number of kept inputs, not of all inputs."""
    return 0 < scheme.group_size < shape[1] // 2


def _untile(stored: Array, order: Array, rows: slice) -> Array:
    """From `[input runs, tiles * fields]` to `[outputs, fields along the inputs]`."""
    tiles = stored.reshape(len(stored), -1, order.size).take(order, axis=2)
    matrix = tiles.transpose(1, 2, 0, 3).reshape(tiles.shape[1] * TILE_OUTPUTS, -1)
    skip = rows.start % TILE_OUTPUTS
    return matrix[skip : skip + rows.stop - rows.start]


@cache
def _code_order(bits: int) -> Array:
    """Where a tile stores the code of each `[output, kept input]`."""
    interleave = np.array([0, 2, 4, 6, 1, 3, 5, 7] if bits == 4 else [0, 2, 1, 3])
    field = np.arange(TILE_OUTPUTS * TILE_KEPT)
    index = field - field % len(interleave) + interleave[field % len(interleave)]
    thread, step, half, lane = index // 32, index // 8 % 4, index // 4 % 2, index % 4
    kept = 2 * (thread % 4) + lane % 2 + 8 * (lane // 2)
    output = 16 * (thread // 8) + 8 * (thread // 4 % 2) + 4 * half + step
    order = np.empty((TILE_OUTPUTS, TILE_KEPT), np.intp)
    order[output, kept] = field
    return order


@cache
def _meta_order() -> Array:
    """Where a tile stores the two 16-bit position words of each output."""
    output, word = np.arange(TILE_OUTPUTS)[:, None], np.arange(2)
    slot = 2 * (output % 2) + output % 8 // 4 + 32 * (output % 4 // 2) + 4 * (output // 8)
    order: Array = 2 * (slot - slot % 2 + word) + slot % 2
    return order
