"""Line plots of a value by layer, as inline SVG."""

import html
import math
import re
from collections.abc import Callable, Mapping

from repack.report.document import Plot, printable

WIDTH, HEIGHT = 490, 200
LEFT, RIGHT, TOP, BOTTOM = 52, 330, 10, 166
TICKS = 4
COLORS = ("#3b82f6", "#e8833a", "#22a06b", "#d6508a", "#9a6fe0", "#b8a000", "#19a7b8", "#8b8b8b")

_LAYER = re.compile(r"\b(?:layers|h|blocks)\.(\d{1,6})\.")


def by_layer(
    values: Mapping[str, float], combine: Callable[[float, float], float] = max
) -> dict[str, dict[int, float]]:
    """Values by module name, as one series for each kind of module."""
    series: dict[str, dict[int, float]] = {}
    for name, value in values.items():
        if match := _LAYER.search(name):
            points, layer = series.setdefault(name.rpartition(".")[2], {}), int(match[1])
            points[layer] = combine(points.get(layer, value), value)
    return series


def svg(plot: Plot) -> str:
    """The highest few series, or nothing if no value can be drawn."""
    series = {
        name: {
            layer: math.log10(value) if plot.logarithmic else value
            for layer, value in sorted(points.items())
            if math.isfinite(value) and (value > 0 or not plot.logarithmic)
        }
        for name, points in sorted(plot.series.items(), key=_peak, reverse=True)[: len(COLORS)]
    }
    heights = [height for points in series.values() for height in points.values()]
    if not heights:
        return ""
    low, high = (min(heights) if plot.logarithmic else 0), max(heights)
    high = high if high > low else low + 1
    last = max(layer for points in series.values() for layer in points)

    def x(layer: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * (layer / last if last else 0.5), 1)

    def y(height: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (height - low) / (high - low), 1)

    parts = [_label((LEFT + RIGHT) / 2, HEIGHT - 4, "layer")]
    for tick in range(TICKS + 1):
        height, layer = low + (high - low) * tick / TICKS, last * tick // TICKS
        value = 10**height if plot.logarithmic else height
        parts += [
            f'<line x1="{LEFT}" x2="{RIGHT}" y1="{y(height)}" y2="{y(height)}"/>',
            _label(LEFT - 6, y(height) + 4, f"{value:.3g}", "end"),
            _label(x(layer), BOTTOM + 16, str(layer)),
        ]
    for row, ((name, points), color) in enumerate(zip(series.items(), COLORS, strict=False)):
        spots = [(x(layer), y(height)) for layer, height in points.items()]
        path = " ".join(f"{across},{up}" for across, up in spots)
        parts += [
            f'<g fill="{color}"><polyline points="{path}" fill="none" stroke="{color}"/>',
            *(f'<circle cx="{across}" cy="{up}" r="2"/>' for across, up in spots),
            _label(RIGHT + 10, TOP + 6 + 15 * row, name, "start"),
            "</g>",
        ]
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img">{"".join(parts)}</svg>'


def _peak(series: tuple[str, Mapping[int, float]]) -> float:
    return max(series[1].values(), default=0)


def _label(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{html.escape(printable(text))}</text>'
