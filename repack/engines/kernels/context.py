"""What vLLM's choice of kernels takes from the model as a whole, rather than from one layer."""

from typing import NamedTuple

from repack.formats.methods.modelopt import MIXED, ModeloptMethod
from repack.model.model import Model


class Context(NamedTuple):
    model_type: str = ""
    is_mixed_precision: bool = False
    """ModelOpt's MIXED_PRECISION, which has a config class and limits of its own."""

    has_static_order: bool = False
    """compressed-tensors' `actorder: weight`, which stores nothing and should change nothing."""

    has_sparse_targets: bool = False


def context_of(model: Model) -> Context:
    method, groups = model.method, model.method.raw.get("config_groups")
    return Context(
        str(model.config.get("model_type")),
        isinstance(method, ModeloptMethod) and method.algorithm == MIXED,
        any(map(_is_statically_ordered, groups.values())) if isinstance(groups, dict) else False,
        has_sparse_targets(model),
    )


def _is_statically_ordered(group: object) -> bool:
    weights = group.get("weights") if isinstance(group, dict) else None
    return isinstance(weights, dict) and weights.get("actorder") in ("static", "weight")


def has_sparse_targets(model: Model) -> bool:
    sparsity = model.method.raw.get("sparsity_config")
    return isinstance(sparsity, dict) and bool(sparsity.get("targets"))
