"""What a reader must know before relying on a comparison."""

from collections.abc import Iterator, Sequence

import numpy as np

from widefed.algorithms.newton import Newton
from widefed.io.result import RunRecord
from widefed.io.summary import spent_epsilon
from widefed.report import run_text
from widefed.studies.compare.candidates import STEP_SETTINGS, Candidates
from widefed.studies.compare.findings import Findings
from widefed.text import count, listed


def cautions(first: Candidates, findings: Findings, results: Sequence[RunRecord]) -> Iterator[str]:
    experiment, settings = first.default, first.default.settings
    clients = np.count_nonzero(experiment.federation.train.sizes)
    if len(findings.clients) < clients:
        sample = f"{len(findings.clients)} of the {clients:,} clients"
        yield f"Scores for training alone and on own rows come from {sample}, drawn at random."
    if len(results) == 1:
        yield "With one seed, the intervals leave out the randomness of training. Use more seeds."
    if experiment.config.personalises:
        yield "The federated scores are those of each client's personal model."
    if (
        first.linear
        and not first.federated_linear
        and first.tunes_federated
        and not isinstance(experiment.config.algorithm, Newton)
    ):
        yield (
            "Your settings for the federation rule out its exact linear model and its offsets, which the "
            "other ways may use. Leave them out to see the best that federating can do."
        )
    if (
        first.tabular
        and first.is_free()
        and (fixed := [key for key in sorted(STEP_SETTINGS, key=len) if not first.is_free(key)])
    ):
        yield (
            f"Tuning did not vary what the settings give, such as {fixed[0]}, and so fitted no linear model "
            "exactly. With fewer settings, every way may do better."
        )
    if settings.rows_are_secret:
        yield "Only the federated runs use privacy. Each spends its own ε, and none covers these scores."
        if first.is_free():
            yield "The federated way was not tuned, because ε would not cover a choice that the rows made."
    if settings.protects_examples:
        spent = run_text.epsilon(max(map(spent_epsilon, results)))
        yield f"A federated run spent at most ε = {spent}. The other ways trained without clipping or noise."
    for key, cause in (("callback", "A callback"), ("budget", "The privacy budget")):
        if any(result.summary.get("stopped_by") == key for result in results):
            yield f"{cause} stopped federated runs early, so they had fewer rounds than were chosen."
    if settings.test_clients:
        yield "Clients that never train are left out of this comparison. Each run's summary scores them."
    if findings.diverged:
        names = listed(experiment.federation.names[k] for k in sorted(findings.diverged))
        yield f"Training alone diverged for {names}. Their scores are left out."
    if rejected := sum(result.summary["rejected_updates"] for result in results):
        yield f"The server rejected {count(rejected, 'client update')} with NaN or infinite values."
    yield from run_text.score_notes(results)
