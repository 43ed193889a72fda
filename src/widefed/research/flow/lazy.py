"""The same neurons trained under mean-field and under lazy scaling, on two classes in the plane."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from widefed import wide
from widefed.randomness import Purpose, stream
from widefed.report.page import Section
from widefed.report.style import COLOURS, new_axes
from widefed.research.flow.common import Findings, Lab, fitted_order, log_axes, order_in_words, plot_means
from widefed.research.flow.settings import Lazy
from widefed.wide.network import Scaling

SCALINGS: tuple[Scaling, ...] = ("mean-field", "lazy")
TEST_EXAMPLES, KERNEL_EXAMPLES, PIXELS = 2000, 100, 160


def chequers(count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Nine round clusters on a 3×3 board, whose classes alternate."""
    squares = np.stack(np.divmod(np.arange(count) % 9, 3), 1)
    points = squares - 1 + 0.13 * rng.standard_normal((count, 2))
    return torch.from_numpy(points).float(), torch.from_numpy(1.0 - 2 * (squares.sum(1) % 2)).float()


def run(settings: Lazy, lab: Lab) -> Findings:
    lab.require_room(4 * settings.repeats * max(settings.widths) * TEST_EXAMPLES // 2)
    lab.begin(
        f"Two scalings, with {settings.repeats:,} repeats at each of {len(settings.widths):,} widths",
        2 * len(settings.widths) * settings.steps,
    )
    (x, y), (test_x, test_y) = (
        [each.to(lab.device) for each in chequers(count, stream(settings.seed, purpose))]
        for count, purpose in ((settings.examples, Purpose.SETUP), (TEST_EXAMPLES, Purpose.TEST))
    )
    risk, tables, widest = wide.DataRisk(x, y, "logistic"), [], {}
    for scaling in SCALINGS:
        for width in sorted(settings.widths):
            start = wide.Network.random(
                width,
                2,
                repeats=settings.repeats,
                start="normal",
                seed=settings.seed,
                scaling=scaling,
                bias=True,
                dtype=torch.float32,
                device=lab.device,
            )
            end = wide.simulate(
                start, risk, wide.Descent(settings.lr), settings.steps, record={}, on_step=lab.tick
            ).network
            before, after = (each.tangent_kernel(x[:KERNEL_EXAMPLES]) for each in (start, end))
            columns = {
                "movement": (end.particles - start.particles).norm(dim=(-2, -1))
                / start.particles.norm(dim=(-2, -1)),
                "kernel_change": (after - before).norm(dim=(-2, -1)) / before.norm(dim=(-2, -1)),
                "risk": risk(end),
                "test_accuracy": (end(test_x).sign() == test_y).float().mean(-1),
            }
            tables.append(
                pd.DataFrame(
                    {
                        "scaling": scaling,
                        "width": width,
                        "repeat": range(settings.repeats),
                        **{name: each.cpu().numpy() for name, each in columns.items()},
                    }
                )
            )
            widest[scaling] = end[0]
    results = pd.concat(tables, ignore_index=True)
    sentences, orders = [], {}
    for scaling in SCALINGS:
        own = results[results["scaling"] == scaling]
        orders[scaling], last = (
            fitted_order(own["width"].tolist(), own["movement"].tolist()),
            own[own["width"] == max(settings.widths)].mean(numeric_only=True),
        )
        sentences.append(
            f"Under {scaling} scaling the neurons' movement has {order_in_words(*orders[scaling])}. At "
            f"width {max(settings.widths):,} they move by {last['movement']:.2g} times their length, the "
            f"tangent kernel changes by {last['kernel_change']:.3g} times its size, and test accuracy is "
            f"{last['test_accuracy']:.1%}."
        )
    # An output of zero has the risk log 2. Too high a rate can also kill every neuron, which ends there.
    failed = int((~(results["risk"] < 0.999 * np.log(2))).sum())
    figures = {
        "orders": {name: {"order": order, "margin": margin} for name, (order, margin) in orders.items()}
    }
    return Findings(
        results,
        sentences,
        lambda: _sections(results, widest, x, y),
        figures,
        [f"Runs that diverged or learnt nothing: {failed:,}. Lower lr, or else raise steps."] * bool(failed),
    )


def _sections(
    results: pd.DataFrame, widest: Mapping[Scaling, wide.Network], x: Tensor, y: Tensor
) -> Iterator[Section]:
    pictures: dict[str, tuple[str, Figure | None]] = {}
    for column, caption in (
        ("movement", "How far the neurons move"),
        ("kernel_change", "How far the tangent kernel moves"),
    ):
        figure, axes = new_axes("Width", "Change, over the size at the start", height=3.5)
        for position, scaling in enumerate(SCALINGS):
            plot_means(
                axes,
                results[results["scaling"] == scaling],
                "width",
                column,
                color=COLOURS[position],
                label=scaling,
            )
        figure.legend(loc="outside lower center", ncols=2)
        if drawable := results[column].between(1e-30, 1e30).all():
            log_axes(axes, results["width"].tolist())
        pictures[column] = caption, figure if drawable else None
    yield Section(
        "Movement",
        "Both start from the same standard normal neurons. Bars are 95% intervals of the mean over repeats.",
        pictures,
    )
    boundaries = {
        f"boundary_{name}": (f"{name.capitalize()}, width {each.width:,}", _boundary(each, x, y))
        for name, each in widest.items()
    }
    yield Section("Decision boundaries", "Of the first repeat, with the training examples.", dict(boundaries))


def _boundary(network: wide.Network, x: Tensor, y: Tensor) -> Figure | None:
    along = torch.linspace(-1.8, 1.8, PIXELS)
    outputs = (
        torch.cat([network(rows) for rows in torch.cartesian_prod(along, along).split(PIXELS)])
        .view(PIXELS, PIXELS)
        .T.cpu()
    )
    if not outputs.isfinite().all():
        return None
    figure, axes = new_axes("", "", height=4.2)
    axes.contourf(along, along, outputs, [-np.inf, 0, np.inf], colors=COLOURS[:2], alpha=0.18)
    for label, marker, colour in ((-1, "s", COLOURS[0]), (1, "o", COLOURS[1])):
        axes.plot(*x[y == label].T.cpu(), marker, color=colour, markersize=3.5)
    axes.set(aspect="equal", xticks=[-1, 0, 1], yticks=[-1, 0, 1])
    axes.grid(visible=False)
    return figure
