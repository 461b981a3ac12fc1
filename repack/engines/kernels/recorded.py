"""What the release did with a layer's scheme when it was run on this chip."""

from repack.engines.kernels.names import UNQUANTIZED
from repack.engines.kernels.sharded_layer import TO_COMPRESSED_TENSORS, TO_DENSE, ShardedLayer
from repack.engines.problem import REFUSED, WRONG_NUMBERS
from repack.engines.profiles.profile import Observation
from repack.formats.methods.compressed_tensors import BITMASK_FORMATS
from repack.formats.spec import Quirk
from repack.model.needs import ChannelScales, Convert, Need, OrderColumns

_OTHER_METHODS = TO_COMPRESSED_TENSORS, Convert("gptq"), Convert("awq")


def observed(layer: ShardedLayer) -> Observation | None:
    profile = layer.target.release.profile
    if profile is None:
        return None
    return profile.of_scheme(
        layer.chip, layer.dtype, layer.method.name, layer.encoding, is_routed=layer.is_routed
    )


def recorded_class(layer: ShardedLayer) -> str | None:
    """The class that takes the scheme, for a shape that every kernel likes."""
    profile, observation = layer.target.release.profile, observed(layer)
    if layer.encoding.format == "dense":
        return UNQUANTIZED
    if _refuses_layout(layer):
        return None
    if observation is None:
        if profile and profile.covers(layer.chip):  # otherwise the target is in doubt as a whole
            layer.admit_unknown()
    elif not observation.is_sound:
        report_failure(layer, observation)
    return (observation and observation.kernel) or None


def _refuses_layout(layer: ShardedLayer) -> bool:
    """Layouts that are left out of profiles, as neither SGLang nor vLLM on ROCm reads them."""
    release, encoding = layer.target.release, layer.encoding
    cures = (TO_COMPRESSED_TENSORS, TO_DENSE) if encoding.weights else (TO_DENSE,)
    if encoding.format in ("marlin-24", "uncompressed", *BITMASK_FORMATS):
        code = "unsupported-scheme" if encoding.format == "uncompressed" else "sparsity-refused"
        layer.refuse(code, f"{release} does not read the {encoding.format} format.", *cures)
    elif Quirk.DIVIDING_SCALES in encoding.quirks:
        message = f"These FP8 scales divide, and {release} multiplies by them."
        layer.report(WRONG_NUMBERS, "unsupported-format", message, *cures)
    return layer.is_refused


def check_against_profile(layer: ShardedLayer) -> None:
    """The rules are written for shapes, and do not know each release's every gap."""
    target, observation = layer.target, observed(layer)
    if observation is None or observation.is_sound or layer.is_refused:
        return
    if layer.context.is_mixed_precision and "Minimum capability" in observation.error:
        return  # its config class has a floor of its own
    if target.cuda_toolkit or target.quantization:  # the profile was made with neither
        layer.admit_unknown()
    else:
        report_failure(layer, observation)


def report_failure(layer: ShardedLayer, observation: Observation) -> None:
    release = layer.target.release
    what = f"{'experts' if layer.is_routed else 'linear layers'} in {layer.encoding}"
    if "float16" in observation.error and layer.dtype == "bfloat16":
        message = f'{release} stops with "{observation.error}". Use --dtype float16.'
        layer.refuse("dtype-refused", message, *_cures(layer))
        return
    consequence = REFUSED if observation.error else WRONG_NUMBERS
    message = f"{release} does not take {what} under {layer.method.name}. It {observation.outcome}."
    layer.report(consequence, "unsupported-scheme", message, *_cures(layer))


def _cures(layer: ShardedLayer) -> list[Need]:
    """The profile does not say what is wrong with a scheme, so the planner tries each change."""
    scheme = layer.scheme
    cures: list[Need] = [OrderColumns()] if scheme.act_order else layer.usable_groups()
    if scheme.strategy == "tensor":
        cures.append(ChannelScales())
    return [*cures, *(_OTHER_METHODS if scheme.type == "int" else _OTHER_METHODS[:1]), TO_DENSE]
