"""Modules that are related to the base's, and further from them than their peers are."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from math import sqrt
from statistics import median

from repack.validate.samples.match import ModuleMatch
from repack.wording import layer_of, name_pattern

FEW = 0.25
"""Past this share of modules, a change is taken to be the whole model's."""

LEAST_ERROR = 0.02
FEWEST_PEERS = 8
LEAST_EXCESS = 1.15
MOST_EXCESS = 3
"""How many times its peers' noise a module may have: after plain rounding, and after any other."""

PLAIN_STEPS = 0.46  # nine tenths of the weights lie within 0.45 steps of the nearest code
NOISE_ERROR = 3  # over the root of a sample's size, it bounds the chance error of its noise


def rounded_from_other_weights(
    matches: Sequence[ModuleMatch], moved_layers: Collection[str]
) -> list[ModuleMatch]:
    """Those that do not round the base, in a model whose quantizer keeps that provable.

    auto-round tunes the codes of some layers and not of others, but it never moves a layer's norms.
    """
    kinds, layers = _grouped(matches, _kind), _grouped(matches, _layer)
    tuned = {
        layer
        for layer, members in layers.items()
        if layer not in moved_layers and 2 * _rounding(members) < len(members) - 1
    }
    unmoved = [m for m in matches if _layer(m) not in tuned and _layer(m) not in moved_layers]
    if not unmoved or _rounding(unmoved) < (1 - FEW) * len(unmoved):
        return []
    return [
        match
        for members in kinds.values()
        if 2 * _rounding(members) >= len(members)
        for match in members
        if match.rounds_base is False and _layer(match) not in tuned
    ]


def noisier_than_peers(
    matches: Sequence[ModuleMatch], moved_layers: Collection[str]
) -> Iterator[ModuleMatch]:
    """One quantizer leaves about the same noise in modules of one kind, or of one layer."""
    for peers in _grouped(matches, lambda match: match.pair.encoding).values():
        usual = _median_noise(peers) if peers[0].pair.is_lossy else 0
        layers = {layer: _median_noise(each) for layer, each in _grouped(peers, _layer).items()}
        for members in _grouped(peers, _kind).values():
            of_kind = _noise_limit(members, usual)
            for match in members:
                of_layer = min(LEAST_EXCESS * layers[_layer(match)], MOST_EXCESS * usual)
                limit = of_kind if _layer(match) in moved_layers else max(of_kind, of_layer)
                least_noise = match.noise * (1 - NOISE_ERROR / sqrt(match.size))
                if least_noise > limit and match.error > LEAST_ERROR and not match.rounds_base:
                    yield match


def in_noisy_layers(
    noisy: Sequence[ModuleMatch], matches: Sequence[ModuleMatch], moved_layers: Collection[str]
) -> list[ModuleMatch]:
    """Those that make up most of a layer whose norms moved too, in a plainly rounded model."""
    quantized = [match for match in matches if match.pair.encoding.weights]
    if not quantized or _median_noise(quantized) >= PLAIN_STEPS:
        return []
    layers = _grouped(matches, _layer)
    return [
        match
        for layer, members in _grouped(noisy, _layer).items()
        if layer and layer in moved_layers and 2 * len(members) > len(layers[layer])
        for match in members
    ]


def _noise_limit(members: list[ModuleMatch], usual: float) -> float:
    """Plain rounding leaves the same noise everywhere. GPTQ's varies from module to module."""
    if len(members) < FEWEST_PEERS:
        return MOST_EXCESS * usual
    middle = _median_noise(members)
    is_plain = members[0].pair.encoding.weights and middle < PLAIN_STEPS
    return middle * (LEAST_EXCESS if is_plain else MOST_EXCESS)


def _rounding(matches: list[ModuleMatch]) -> int:
    return sum(match.rounds_base is True for match in matches)


def _median_noise(matches: list[ModuleMatch]) -> float:
    return median(match.noise for match in matches)


def _kind(match: ModuleMatch) -> Hashable:
    return name_pattern(match.name), match.pair.encoding


def _layer(match: ModuleMatch) -> str:
    return layer_of(match.name)


def _grouped(
    matches: Sequence[ModuleMatch], key: Callable[[ModuleMatch], Hashable]
) -> dict[Hashable, list[ModuleMatch]]:
    groups = defaultdict(list)
    for match in matches:
        groups[key(match)].append(match)
    return groups
