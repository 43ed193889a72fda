"""The figures, tables and sections that show an inversion. All but the summary hold real rows."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from widefed.algorithms.distributions import Reals
from widefed.data.federation import Indices
from widefed.report.legend import add_legend
from widefed.report.page import Drawing, Section
from widefed.report.style import COLOURS, GREY, new_figure
from widefed.report.table import Table
from widefed.studies.audit.inversion.result import MAX_PSNR, Case, Inversion, case_label
from widefed.studies.audit.inversion.tables import RECOVERED_WITHIN, TableForm

IMAGES_SHOWN, ROWS_SHOWN, COLUMNS_SHOWN = 5, 3, 40
KINDS = ("Original", "Reconstruction", "Blind guess")


def sections(inversion: Inversion) -> Iterator[Section]:
    if not inversion.cases:
        yield Section("Gradient inversion", inversion.verdict())
        return
    form = inversion.form
    scale = "with pixels from 0 to 1" if inversion.kind == "image" else "with values scaled by their range"
    measures = (
        f"PSNR is −10·log₁₀ of the mean squared error, {scale}. It is capped at {MAX_PSNR:g} dB, and each "
        "10 dB is a tenth of the squared error. The blind guess uses no update. It is the average of other "
        "rows, or as many other rows as the batch has, whichever scores better."
    )
    if isinstance(form, TableForm):
        measures += (
            f" A cell is right if it has the category, or is within {RECOVERED_WITHIN:.0%} of the range."
        )
    yield Section(
        "Gradient inversion",
        [inversion.verdict(), measures, *inversion.notes],
        scores_figures([case.as_json() for case in inversion.cases]),
        summary_table(inversion),
        wide=True,
    )
    if isinstance(form, TableForm):
        for case in inversion.cases:
            text = f"{_selection(case, ROWS_SHOWN)} A tick marks a cell that is right."
            yield Section(
                f"Rows from {case.label}", text, table=_rows_table(inversion, form, case), wide=True
            )
        return
    figures = {
        f"inversion-{number}": (
            case.label.capitalize(),
            partial(examples_figure, case, inversion.kind == "image"),
        )
        for number, case in enumerate(inversion.cases, 1)
    }
    text = f"Each case shows up to {IMAGES_SHOWN} examples, from its best reconstruction to its worst."
    yield Section("Reconstructions", text, figures)


def summary_table(inversion: Inversion) -> Table:
    cases = inversion.cases
    columns = {
        "Privacy": [case.privacy for case in cases],
        "Method": [case.method for case in cases],
        "Leaks": ["yes" if case.leaks else "not shown" for case in cases],
        "Batch": [str(case.batch_size) for case in cases],
        "Steps": [str(case.local_steps) for case in cases],
        "PSNR (dB)": [f"{case.psnr:.1f}" for case in cases],
        "Blind (dB)": [f"{case.blind_psnr:.1f}" for case in cases],
    }
    shares = {"Cells": "recovered", "Blind cells": "blind_recovered", "Labels": "labels_recovered"}
    for heading, name in shares.items():
        if cases and getattr(cases[0], name) is not None:
            columns[heading] = [f"{getattr(case, name):.0%}" for case in cases]
    caption = "What one update reveals. The first row has the run's batch size and privacy."
    return Table(caption, list(columns), list(zip(*columns.values(), strict=True)), 3, bold_rows=[0])


def scores_figures(cases: Sequence[Mapping[str, Any]]) -> dict[str, tuple[str, Drawing]]:
    """Of the cases as audit.json has them, without any row."""
    return {"inversion": ("Reconstructions against a blind guess", partial(_scores_figure, cases))}


def _scores_figure(cases: Sequence[Mapping[str, Any]]) -> Figure:
    places = np.arange(len(cases))
    labels = [case_label(case["batch_size"], case["local_steps"], case["privacy"]) for case in cases]
    drawing = new_figure(5.4, 1.1 + 0.45 * len(cases))
    axes = drawing.add_subplot(xlabel="Mean PSNR (dB)")
    psnrs, blind = [case["psnr"] for case in cases], [case["blind_psnr"] for case in cases]
    bars = axes.barh(places - 0.2, psnrs, 0.4, color=COLOURS[1], label=KINDS[1])
    axes.bar_label(bars, fmt="%.1f", padding=2)
    axes.barh(places + 0.2, blind, 0.4, color=GREY, label=KINDS[2])
    axes.set_yticks(places, ["\n".join(label.rsplit(", ", 1)) for label in labels])
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)
    add_legend(drawing)
    return drawing


def examples_figure(case: Case, are_images: bool) -> Figure:
    shown = _shown(case, IMAGES_SHOWN)
    drawing = new_figure(5.4, 4.2)
    grid = drawing.subplots(3, len(shown), squeeze=False, sharey=False if are_images else "col")
    for column, row in zip(grid.T, shown, strict=True):
        values = case.originals[row], case.reconstructions[row], case.guesses[row]
        scores = "", f"{case.psnrs[row]:.1f} dB", f"{case.blind_psnrs[row]:.1f} dB"
        for axes, each, score in zip(column, values, scores, strict=True):
            _draw(axes, each, are_images)
            axes.set_xlabel(score, labelpad=2)
    for axes, kind in zip(grid[:, 0], KINDS, strict=True):
        axes.set_ylabel(kind)
    return drawing


def _draw(axes: Axes, values: Reals, is_image: bool) -> None:
    if is_image:
        pixels = np.moveaxis(values[:3], 0, -1) if len(values) >= 3 else values[0]
        axes.imshow(pixels, cmap="gray", vmin=0, vmax=1, interpolation="none")
        axes.spines[:].set_visible(False)
    else:
        axes.plot(np.ravel(values), linewidth=0.8, marker="." if values.size < 32 else "", color=COLOURS[0])
    axes.set(xticks=[], yticks=[])


def _rows_table(inversion: Inversion, form: TableForm, case: Case) -> Table:
    """With a line for each of the user's columns, since a table often has more than fit across a page."""
    header, columns = (
        ["Column"],
        [[*form.columns[:COLUMNS_SHOWN], inversion.target.name if inversion.target else "label"]],
    )
    for number, row in enumerate(_shown(case, ROWS_SHOWN), 1):
        original, (label, inferred) = case.originals[row], _label_cells(inversion, case, row)
        found, guess = (
            list(map(_marked, form.texts(each), form.recovered(original, each)))[:COLUMNS_SHOWN]
            for each in (case.reconstructions[row], case.guesses[row])
        )
        header += [f"{KINDS[0]} {number}", *KINDS[1:]]
        columns += [[*form.texts(original)[:COLUMNS_SHOWN], label], [*found, inferred], [*guess, ""]]
    lines, count = list(zip(*columns, strict=True)), len(form.columns)
    caption = f"The first {COLUMNS_SHOWN} of {count:,} columns" if count > COLUMNS_SHOWN else ""
    return Table(caption, header, lines[:-1] if case.labels is None else lines, numeric_from=len(header))


def _label_cells(inversion: Inversion, case: Case, row: int) -> tuple[str, str]:
    if case.labels is None or case.inferred_labels is None:
        return "", ""
    names = dict(enumerate((inversion.target and inversion.target.classes) or ()))
    true, inferred = (names.get(each[row], str(each[row])) for each in (case.labels, case.inferred_labels))
    return true, _marked(inferred, true == inferred)


def _marked(text: str, is_right: bool) -> str:
    return f"{text} ✓" if is_right else text


def _shown(case: Case, most: int) -> Indices:
    """Evenly spaced from the best to the worst, so that the selection flatters nothing."""
    ranked = np.argsort(-case.psnrs, kind="stable")
    shown: Indices = ranked[np.linspace(0, len(ranked) - 1, min(most, len(ranked))).round().astype(np.int64)]
    return shown


def _selection(case: Case, most: int) -> str:
    count = len(case.psnrs)
    return f"These are {min(most, count)} of {count} rows, from the best reconstruction to the worst."
