"""Draws bandwidth against message size as SVG, with both axes logarithmic."""

import math
from collections.abc import Mapping

LEFT, RIGHT, TOP, BOTTOM = 60, 700, 40, 360
COLOURS = ["#0072b2", "#56b4e9", "#d55e00", "#777777"]
HEAD = """\
<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 730 390" font-family="sans-serif" font-size="11">
<rect width="730" height="390" fill="white"/>"""


def size_name(size: int) -> str:
    steps = (size.bit_length() - 1) // 10
    return f"{size >> 10 * steps} {['B', 'KiB', 'MiB', 'GiB'][steps]}"


def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#222") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def bandwidth_by_size(title: str, curves: Mapping[str, Mapping[int, float]]) -> str:
    values = [value for curve in curves.values() for value in curve.values()]
    lowest, highest = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
    last_power = max(max(curve) for curve in curves.values()).bit_length() - 1

    def x_of(size: int) -> float:
        return LEFT + (RIGHT - LEFT) * math.log2(size) / last_power

    def y_of(value: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (math.log10(value) - lowest) / (highest - lowest)

    parts = [text(LEFT, TOP - 16, f"{title}, GB/s", "start")]
    for value in (10.0**power for power in range(lowest, highest + 1)):
        parts.append(f'<path d="M{LEFT} {y_of(value):.0f}H{RIGHT}" stroke="#ddd"/>')
        parts.append(text(LEFT - 8, y_of(value) + 4, f"{value:g}", "end"))
    for size in (1 << power for power in range(0, last_power + 1, 2)):
        parts.append(f'<path d="M{x_of(size):.0f} {TOP}V{BOTTOM}" stroke="#eee"/>')
        parts.append(text(x_of(size), BOTTOM + 18, size_name(size)))
    for at, (name, curve) in enumerate(curves.items()):
        points = " ".join(f"{x_of(size):.0f},{y_of(value):.0f}" for size, value in curve.items())
        colour = COLOURS[at]
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(text(RIGHT - 10, BOTTOM - 70 + 18 * at, name, "end", colour))
    return "\n".join([HEAD, *parts, "</svg>\n"])
