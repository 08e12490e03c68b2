"""Draws the README's chart from the speed benchmark's rounds."""

from pathlib import Path
from statistics import fmean
from typing import Any

from ragserve.units import GIB

BARS = {"llama.cpp": "llama.cpp", "engine": "ragserve, the same prompts", "system": "ragserve, its own context"}
_WIDTH, _LEFT, _LONGEST_BAR, _LINE = 780, 210, 430, 26

Rounds = list[dict[str, Any]]


def draw(races: dict[str, Rounds], path: Path) -> None:
    def mean(rounds: Rounds, name: str, key: str) -> float:
        return fmean(one[name][key] for one in rounds)

    outside = {name: rounds for name, rounds in races.items() if name != "nq-open"}
    panels = {"Questions about one fact": races.get("nq-open", [])}
    panels[", ".join(outside).capitalize()] = [one for rounds in outside.values() for one in rounds]
    panels = {title: rounds for title, rounds in panels.items() if rounds}
    longest_s = max(mean(rounds, name, "mean_s") for rounds in panels.values() for name in BARS)
    heading = "Mean time to an answer, with eight questions at once. SmolLM2-1.7B-Instruct in Q4_K_M on two CPU cores."
    shapes, y = [f'<text x="12" y="24">{heading}</text>'], 34
    for title, rounds in panels.items():
        y += _LINE + 8
        shapes.append(f'<text x="12" y="{y - 6}" font-weight="bold">{title}</text>')
        for name, caption in BARS.items():
            colour, seconds = "#2563eb" if "ragserve" in caption else "#9ca3af", mean(rounds, name, "mean_s")
            length = round(_LONGEST_BAR * seconds / longest_s)
            label = f"{seconds:.0f} s, in {mean(rounds, name, 'peak_rss_bytes') / GIB:.1f} GiB"
            shapes += [
                f'<text x="{_LEFT - 8}" y="{y + 16}" text-anchor="end">{caption}</text>',
                f'<rect x="{_LEFT}" y="{y + 2}" width="{length}" height="20" fill="{colour}"/>',
                f'<text x="{_LEFT + length + 8}" y="{y + 16}">{label}</text>',
            ]
            y += _LINE
    size = f'width="{_WIDTH}" height="{y + 12}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#222">'
    path.write_text("\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"]))
