"""Draws slice copy speeds from the benchmark's output: chart.py < bench.log > docs/copies.svg"""

import math
import re
import sys

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 760, 340, 56, 130, 36, 40
FIRST, LAST, TOP_SPEED = 12, 32, 60  # Powers of two, and GB/s.
ROW = re.compile(r"(up|down) (\d+) \| raw ([\d.]+) us .*\| cuda-rt ([\d.]+) us")
STYLES = {"cuda-rt": "#1f6feb", "raw": "#777"}


def x(power: float) -> float:
    return LEFT + (power - FIRST) / (LAST - FIRST) * (WIDTH - LEFT - RIGHT)


def y(speed: float) -> float:
    return HEIGHT - BOTTOM - speed / TOP_SPEED * (HEIGHT - TOP - BOTTOM)


def text(at_x: float, at_y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{at_x:.0f}" y="{at_y:.0f}" text-anchor="{anchor}">{words}</text>'


def main() -> None:
    lines: dict[tuple[str, str], list[str]] = {}
    for way, size, raw, ours in ROW.findall(sys.stdin.read()):
        power = math.log2(int(size))
        for name, microseconds in (("cuda-rt", ours), ("raw", raw)):
            if power >= FIRST:
                point = f"{x(power):.0f},{y(int(size) / float(microseconds) / 1e3):.0f}"
                lines.setdefault((name, way), []).append(point)
    if not lines:
        sys.exit("the input has no rows of `bench sizes`")

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="13">',
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        text(LEFT, 20, "Copies of ordinary slices, in GB/s"),
    ]
    for speed in range(0, TOP_SPEED + 1, 10):
        parts.append(f'<path d="M{LEFT} {y(speed):.0f}H{WIDTH - RIGHT}" stroke="#e3e3e3"/>')
        parts.append(text(LEFT - 8, y(speed) + 4, str(speed), "end"))
    for tick in range(FIRST, LAST + 1, 4):
        label = f"{1 << tick % 10} {('B', 'KiB', 'MiB', 'GiB')[tick // 10]}"
        parts.append(text(x(tick), HEIGHT - BOTTOM + 20, label, "middle"))
    for row, ((name, way), points) in enumerate(sorted(lines.items())):
        dashes = "5 4" if way == "down" else "none"
        style = f'fill="none" stroke="{STYLES[name]}" stroke-width="2" stroke-dasharray="{dashes}"'
        key_x, key_y = WIDTH - RIGHT + 10, TOP + 20 * row + 10
        parts.append(f'<polyline points="{" ".join(points)}" {style}/>')
        parts.append(f'<path d="M{key_x} {key_y}h22" {style}/>')
        parts.append(text(key_x + 28, key_y + 4, f"{name} {way}"))
    print("\n".join([*parts, "</svg>"]))


if __name__ == "__main__":
    main()
