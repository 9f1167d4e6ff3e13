"""The result of a race, as a Markdown table and as a chart."""

from dataclasses import dataclass
from math import log2
from statistics import geometric_mean, median
from xml.sax.saxutils import escape

from tests.race.workloads import Workload

OURS = "appliance"


@dataclass(frozen=True)
class Row:
    workload: Workload
    seconds: dict
    """Each contender's times."""

    @property
    def best_peer(self):
        return min((name for name in self.seconds if name != OURS), key=self.median)

    @property
    def ratio(self):
        return self.median(self.best_peer) / self.median(OURS)

    def median(self, name):
        return median(self.seconds[name])

    def cell(self, name):
        if name not in self.seconds:
            return "-"
        dropped = len(self.seconds[name]) < len(self.seconds[OURS])
        return f"{self.median(name):.3g}" + "†" * dropped


def markdown(header, lines):
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *lines))


def table(rows):
    header = "workload", "seconds", OURS, "llama-server", "Ollama", "best peer", "ratio", "target"
    lines = [
        (
            row.workload.title,
            row.workload.measure,
            *map(row.cell, (OURS, "llama-server", "ollama")),
            f"{row.cell(row.best_peer)} (`{row.best_peer}`)",
            f"{row.ratio:.2f}",
            f"{row.workload.target:g}" + ", missed" * (row.ratio < row.workload.target),
        )
        for row in rows
    ]
    mean = geometric_mean(row.ratio for row in rows)
    return (
        f"{markdown(header, lines)}\n\nGeometric mean of the ratios: {mean:.2f}. "
        "† marks a peer that was left out of later rounds, being far behind the best."
    )


def chart(rows):
    """Bars on a logarithmic scale, from the line where the best peer stands."""
    level, doubling = 380, 55
    marks = [
        '<text x="10" y="20">Times faster than the best peer (line: level with it)</text>',
        f'<path d="M{level} 32v{26 * len(rows) + 4}" stroke="#444"/>',
    ]
    for index, row in enumerate(rows):
        top, length = 36 + 26 * index, log2(row.ratio) * doubling
        colour = "#2f7d5b" if row.ratio >= 1 else "#b5482f"
        marks += [
            f'<text x="10" y="{top + 14}">{escape(row.workload.title)}</text>',
            f'<rect x="{level + min(length, 0):.0f}" y="{top}" width="{abs(length):.0f}" '
            f'height="18" fill="{colour}"/>',
            f'<text x="{level + max(length, 0) + 6:.0f}" y="{top + 14}">{row.ratio:.2f}</text>',
        ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{26 * len(rows) + 46}" '
        'font-family="sans-serif" font-size="14">\n<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(marks)
        + "\n</svg>\n"
    )
