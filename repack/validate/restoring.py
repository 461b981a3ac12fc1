"""Whether a tensor that a quantized model has lost is safe to take back from its base."""

from repack import wording
from repack.arrays import Array, np
from repack.checkpoint.tensor import FLOAT_DTYPES
from repack.errors import CheckpointError
from repack.model.model import Model
from repack.model.needs import CopyTensors, Need
from repack.validate.base_model import matching_base
from repack.wording import layer_of

_NORM_TOLERANCE = 0.01  # quantizers cast between float16 and bfloat16
_SAMPLED_ROWS = 128
_SAMPLED_MODULES = 12


def needs_to_restore(model: Model, base: Model | None, names: list[str]) -> tuple[Need, ...]:
    """Copies these modules and tensors from the base, if they would be the same there."""
    if (base := matching_base(model, base)) is None:
        return ()
    tensors = []
    for name in names:
        module = model.modules.get(name)
        is_module = name in base.modules
        tensor = base.checkpoint.tensors.get(f"{name}.weight" if is_module else name)
        if tensor is None or (is_module and tensor.dtype not in FLOAT_DTYPES):
            return ()
        if module and module.declared.weights:
            return ()
        tensors.append(tensor.name)
    fits = _keeps_norms(model, base) and _keeps_channels(model, base, names)
    return (CopyTensors(tuple(tensors)),) if fits else ()


def _keeps_norms(model: Model, base: Model) -> bool:
    """Smoothing and rotation rewrite the norms, and the base's tensors then no longer fit."""
    if not (model.checkpoint.store.folder and base.checkpoint.store.folder):
        return False
    for name in model.tensors.keys() & base.tensors.keys():
        ours, theirs = model.tensors[name], base.tensors[name]
        if _is_norm(name) and {ours.dtype, theirs.dtype} <= {*FLOAT_DTYPES}:
            try:
                pair = ours.array().astype(np.float32), theirs.array().astype(np.float32)
            except CheckpointError:
                return False
            if ours.shape != theirs.shape or not np.allclose(*pair, _NORM_TOLERANCE, 1e-4):
                return False
    return True


def _keeps_channels(model: Model, base: Model, lost: list[str]) -> bool:
    """The norms that would show smoothing may be the very ones that are lost. Matrices show it too.

    Each layer that lost a norm must have a matrix to compare, and none may be rescaled.
    """
    layers: dict[str, list[str]] = {}
    for name, module in model.modules.items():
        ours, theirs = module.spec, base.modules[name].spec if name in base.modules else None
        if ours and theirs and ours.shape == theirs.shape:
            layers.setdefault(layer_of(name), []).append(name)
    asked = {layer_of(name) for name in lost if _is_norm(name)} - {""}
    asked &= {layer_of(name) for name, module in model.modules.items() if module.parts}
    if not any(map(_is_norm, model.tensors.keys() & base.tensors.keys())):
        if not layers:
            return False
        asked.update(list(layers)[:2])  # no norm is left to show a rotation of the whole model
    try:
        return all(
            layer in layers
            and not any(_is_rescaled(model, base, n) for n in _spread(layers[layer]))
            for layer in asked
        )
    except CheckpointError:
        return False


def _is_norm(name: str) -> bool:
    return name.endswith("norm.weight")


def _spread(names: list[str]) -> list[str]:
    """The first of each kind, which spares most of a layer's experts."""
    return [members[0] for members in wording.module_families(names).values()][:_SAMPLED_MODULES]


def _is_rescaled(model: Model, base: Model, name: str) -> bool:
    weights = model.modules[name].weight(), base.modules[name].weight()
    rows = slice(0, min(_SAMPLED_ROWS, weights[0].spec.shape[0]))
    ours, theirs = (weight.values(rows).astype(np.float64) for weight in weights)
    return _has_scaled_columns(ours, theirs) or _has_scaled_columns(ours.T, theirs.T)


def _has_scaled_columns(ours: Array, theirs: Array) -> bool:
    """Whether each column's best factor is further from 1 than rounding would put it."""
    energy = np.square(theirs).sum(axis=0)
    if not (live := energy > 0).any():
        return False
    ours, theirs, energy = ours[:, live], theirs[:, live], energy[live]
    with np.errstate(all="ignore"):
        factors = (ours * theirs).sum(axis=0) / energy
        noise = np.sqrt(np.square(ours - factors * theirs).mean() / energy)
        drift = np.abs(factors - 1)
        are_most_near = np.median(drift) <= 0.02 + 2 * np.median(noise)
        return not (are_most_near and np.mean(drift > 0.05 + 8 * noise) < 0.005)
