"""Draw the README's chart of speed from the tables of docs/performance.md.

python benchmarks/chart.py
"""

import json
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from widefed.report.style import COLOURS, DOTS_PER_INCH, GREY, INK, figure_style

DOCS = Path(__file__).parents[1] / "docs"
CHART = DOCS / "speed.png"
BLUE, ORANGE = COLOURS[:2]
BASELINES = {"Flower": "Flower", "pfl-research": "pfl-research", "The loop": "PyTorch loop"}


def rows_under(heading: str) -> list[list[str]]:
    """The cells of each table row in one section of the page, without the header rows."""
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines()]
    return [row for row in rows if row and row[0] not in ("Job", "---")]


def ratios() -> dict[str, dict[str, list[float]]]:
    """By job, a round's speed-up and then the same without kernels, or the speed-up of the whole job."""

    def of(row: list[str]) -> list[float]:
        return [float(cell.removesuffix("×")) for cell in row if cell.endswith("×")]

    loop = {row[0].strip("`"): of(row) for row in rows_under("Against a plain PyTorch loop")}
    measured, job = {"rounds": loop}, ""
    for row in rows_under("Against other simulators"):
        job = row[0].split("`")[1] if row[0] else job
        if row[1] != "widefed":
            measured.setdefault(row[1], {})[job] = of(row)
    return measured


def _finish(axes: Axes, title: str, labels: dict[float, str], limit: float) -> None:
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.axvline(1, color=INK, linewidth=0.9)
    axes.set_yticks(list(labels), list(labels.values()))
    axes.set(xlim=(0, limit), ylim=(max(labels) + 0.7, min(labels) - 0.7), xlabel="widefed's speed-up")
    axes.set_xticks(range(1, int(limit), 2))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.grid(axis="y", visible=False)
    axes.tick_params(axis="y", length=0)


def _bars(axes: Axes, places: list[float], values: list[float], **style: object) -> None:
    axes.bar_label(axes.barh(places, values, **style), fmt="{:.1f}", padding=2, fontsize=8.5, color=GREY)


def draw(measured: dict[str, dict[str, list[float]]]) -> Figure:
    figure = Figure(figsize=(10, 4.9), layout="constrained")
    left, right = figure.subplots(1, 2)
    limit = 1.12 * max(each[0] for jobs in measured.values() for each in jobs.values())

    jobs = sorted(measured["rounds"].items(), key=lambda job: -job[1][0])
    _bars(left, list(range(len(jobs))), [each[0] for _, each in jobs], color=BLUE, label="A round")
    without = [(each[1], place) for place, (_, each) in enumerate(jobs) if len(each) > 1]
    left.scatter(
        *zip(*without, strict=True),
        s=22,
        facecolor="white",
        edgecolor=INK,
        zorder=3,
        label="Without widefed's kernels,\nwhich need Linux",
    )
    _finish(left, "Against a tuned PyTorch loop", dict(enumerate(name for name, _ in jobs)), limit)
    left.legend(loc="lower right")

    labels: dict[float, str] = {}
    for group, (baseline, name) in enumerate(BASELINES.items()):
        places = [group * (len(measured[baseline]) + 0.6) + row for row in range(len(measured[baseline]))]
        labels |= {place: f"{name}: {job}" for place, job in zip(places, measured[baseline], strict=True)}
        kinds = (("A round", BLUE, -0.22), ("The whole job:\nstart-up and\n5 or 12 rounds", ORANGE, 0.22))
        for column, (label, colour, shift) in enumerate(kinds):
            values = [each[column] for each in measured[baseline].values()]
            shifted = [place + shift for place in places]
            _bars(right, shifted, values, height=0.44, color=colour, label=None if group else label)
    _finish(right, "Whole jobs, and other simulators", labels, limit)
    right.legend(loc="lower right")
    return figure


if __name__ == "__main__":
    with figure_style():
        # A test compares the description with the page, to notice a chart that is out of date.
        draw(ratios()).savefig(CHART, dpi=DOTS_PER_INCH, metadata={"Description": json.dumps(ratios())})
