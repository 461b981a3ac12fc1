"""Line plots of a value by layer, as inline SVG."""

import html
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle

from repack.report.document import Plot, printable

WIDTH, HEIGHT = 500, 200
LEFT, RIGHT, TOP, BOTTOM = 52, 336, 10, 166
MOST_STEPS = 5
MOST_SERIES = 10
COLORS = (
    *("#3b82f6", "#e8833a", "#22a06b", "#d6508a", "#9a6fe0", "#b8a000", "#19a7b8", "#8b8b8b"),
    *("#d93a2f", "#7cb518", "#a0683c", "#5560c8"),
)

_LAYER = re.compile(r"\b(?:layers|h|blocks)\.(\d{1,6})\.")
_EXPERT_NUMBER = re.compile(r"\.\d+$")

Series = dict[str, dict[int, float]]


def by_layer(values: Mapping[str, float], combine: Callable[[float, float], float] = max) -> Series:
    """Values by module name, as one series for each kind of module."""
    series: Series = {}
    for name, value in values.items():
        if match := _LAYER.search(name):
            kind, layer = _EXPERT_NUMBER.sub("", name).rpartition(".")[2], int(match[1])
            points = series.setdefault(kind, {})
            points[layer] = combine(points.get(layer, value), value)
    return series


def draw(plots: Sequence[Plot]) -> Iterator[tuple[Plot, str]]:
    """Each plot that has a value to show. A series keeps its colour from one to the next."""
    shown = [(plot, series) for plot in plots if (series := _drawable(plot))]
    names = dict.fromkeys(name for _, series in shown for name in series)
    colors = dict(zip(names, cycle(COLORS)))
    return ((plot, _svg(plot, series, colors)) for plot, series in shown)


def _drawable(plot: Plot) -> Series:
    """The highest few series, by name."""
    series = {
        name: {
            layer: math.log10(value) if plot.logarithmic else value
            for layer, value in sorted(points.items())
            if math.isfinite(value) and (value > 0 or not plot.logarithmic)
        }
        for name, points in plot.series.items()
    }
    highest = sorted(filter(series.get, series), key=lambda name: -max(series[name].values()))
    return {name: series[name] for name in sorted(highest[:MOST_SERIES])}


def _svg(plot: Plot, series: Series, colors: Mapping[str, str]) -> str:
    heights = [height for points in series.values() for height in points.values()]
    ticks = _ticks(min(heights) if plot.logarithmic else 0, max(heights), plot.logarithmic)
    last = max(layer for points in series.values() for layer in points)

    def x(layer: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (layer / last if last else 0.5), 1)

    def y(height: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (height - ticks[0]) / (ticks[-1] - ticks[0]), 1)

    parts = [_label((LEFT + RIGHT) / 2, HEIGHT - 4, "layer")]
    for height in ticks:
        value = 10.0 ** min(height, 308) if plot.logarithmic else height
        parts += [
            f'<line x1="{LEFT}" x2="{RIGHT}" y1="{y(height)}" y2="{y(height)}"/>',
            _label(LEFT - 6, y(height) + 4, _tick_text(value, plot.is_share), "end"),
        ]
    layers = (layer for layer in _ticks(0, last, are_whole=True) if layer <= last)
    parts += [_label(x(layer), BOTTOM + 16, f"{layer:g}") for layer in layers]
    for row, (name, points) in enumerate(series.items()):
        spots, color = [(x(layer), y(height)) for layer, height in points.items()], colors[name]
        path = " ".join(f"{across},{up}" for across, up in spots)
        parts += [
            f'<g fill="{color}"><polyline points="{path}" fill="none" stroke="{color}"/>',
            *(f'<circle cx="{across}" cy="{up}" r="2"/>' for across, up in spots),
            _label(RIGHT + 10, TOP + 6 + 15 * row, name, "start"),
            "</g>",
        ]
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img">{"".join(parts)}</svg>'


def _ticks(low: float, high: float, are_whole: bool) -> list[float]:
    """Round numbers, from one at or below `low` to one at or above `high`."""
    least = max((high - low) / MOST_STEPS, 1 if are_whole else 0) or 1 / MOST_STEPS
    power = 10.0 ** math.floor(math.log10(least))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
    first = math.floor(low / step)
    return [step * n for n in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _tick_text(value: float, is_share: bool) -> str:
    """Short enough for the margin."""
    number = 100 * value if is_share else value
    text = f"{number:,.6g}" if number < 1e6 else f"{number:.2g}"
    return re.sub(r"e\+?(-?)0*", r"e\1", text) + ("%" if is_share else "")


def _label(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{html.escape(printable(text))}</text>'
