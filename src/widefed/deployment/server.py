"""The server of a deployed run. It has the sites' counts and no rows, and writes an ordinary run folder."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError

from widefed.config.toml import as_table
from widefed.data.federation import Examples, Federation, Indices, Source, offsets_of
from widefed.data.preprocessing import Preprocessing, TableInputs
from widefed.data.records import listed, quoted
from widefed.deployment.messages import SPLITS, STRANGER, Link, Message
from widefed.deployment.plan import CODE_SETTINGS, Plan, require_wait
from widefed.deployment.remote import RemoteEvaluator, RemoteRound, Sites
from widefed.deployment.survey import Survey, fitted, is_whole, unlisted_notes
from widefed.engine.choice import Engine
from widefed.engine.reference import ReferenceExecutor
from widefed.errors import Diverged, InputError, RunError
from widefed.federated.experiment import Experiment
from widefed.federated.run import Run
from widefed.federated.server import ServerRound
from widefed.io import folder as files
from widefed.io.checkpoint import Checkpoint, read_checkpoint
from widefed.io.result import Result
from widefed.io.resume import resumed
from widefed.reporter import Reporter
from widefed.setup.data_provider import FixedDataProvider
from widefed.setup.device import repeatable
from widefed.setup.prepare import prepare
from widefed.trainer import describe, fit

CPU = torch.device("cpu")
SECONDS_BETWEEN_LOOKS = 1.0


def _counts(
    sites: list[str],
    fitted: Preprocessing,
    sizes: Indices,
    notes: Sequence[str],
    device: torch.device,
    dtype: torch.dtype,
) -> Federation:
    """Sets of the sites' sizes, over a few rows of zeros on which the model can be tried."""
    table, target = fitted.inputs, fitted.target
    assert isinstance(table, TableInputs)
    inputs = torch.zeros((len(SPLITS), sum(each.width for each in table.columns)), dtype=dtype, device=device)
    targets = inputs.new_zeros(len(SPLITS), dtype=torch.int64 if target.labels else dtype)

    def holding(counts: Indices, split: int) -> Examples:
        return Examples(inputs, targets, np.full(counts.sum(), split), offsets_of(counts))

    train, validation, own_test = (holding(counts, split) for split, counts in enumerate(sizes.T))
    note = f"The rows stayed at {len(sites):,} sites ({listed(sites)})."
    everything = holding(sizes.sum(1), 0)
    source = Source(
        everything, names=sites, class_names=target.classes, preprocessing=fitted, notes=[note, *notes]
    )
    return Federation(source, sites, train, validation or None, own_test or None)


def experiment_of(
    plan: Plan, preprocessing: Preprocessing, sizes: Indices, notes: Sequence[str] = (), **changes: Any
) -> Experiment:
    """`sizes` has a row for each site, and a column for each of SPLITS. Call this inside `repeatable`."""
    counts = FixedDataProvider(partial(_counts, plan.sites, preprocessing, sizes, notes))
    return prepare(plan.settings_with({"device": "cpu", **changes}), {}, counts)


class DeployedRun(Run):
    # A round tells the sites which of their old states to forget, so no resume may go back before it.
    checkpoints_every_round = True
    knows_labels = False  # Sites do not say how many rows of each label they hold.

    def __init__(self, experiment: Experiment, sites: Sites, sizes: Indices, folder: Path) -> None:
        self._sites, self._evaluator = sites, RemoteEvaluator(sites, sizes)
        idle = ReferenceExecutor(experiment.learner, experiment.config.work)
        engine = Engine(idle, self._evaluator, files.DEPLOYED, "the rows stay at the sites")
        super().__init__(experiment, engine, folder)

    def start_round(self) -> ServerRound:
        return RemoteRound(self.experiment, self.state, self.round + 1, self._sites)

    def finish(self) -> bool:
        went_back = super().finish()
        self._evaluator.ask_about(self.state.model)
        names = self.experiment.federation.names
        self.summary_entries["unscored_sites"] = [names[site] for site in self._evaluator.unheard]
        return went_back

    def _last_scores(self) -> dict[str, float]:
        """They are taken again, since a site that the last round's scores left out may be back."""
        return self._scores(self.state)


def serve(plan: Plan, link: Link, folder: Path, rounds: int, wait: float, reporter: Reporter) -> Result:
    """Train, or go on with the run that `folder` holds."""
    from widefed.report.run_report import write_report  # Plotting is slow to import.

    plan.settings_with({"rounds": rounds})
    require_wait(wait)
    if not files.holds_a_run(folder):
        files.require_unused(folder)
    with files.sole_writer(folder), files.explaining_write_errors(folder), repeatable(CPU):
        checkpoint = read_checkpoint(folder / files.CHECKPOINT) if files.holds_a_run(folder) else None
        run = f"{plan.identity} {folder.resolve()}"
        reporter.info(f"Waiting up to {wait:g} s for the sites {listed(plan.sites)}.")
        surveys = _survey(plan, link, {"task": "survey", "run": run, "resumes": bool(checkpoint)}, wait)
        preprocessing = fitted(plan, list(surveys.values()))
        sizes = np.array([each.sizes for each in surveys.values()])
        notes = unlisted_notes(list(surveys.values()))
        for note in notes:
            reporter.warning(note)
        experiment = experiment_of(plan, preprocessing, sizes, notes, **_going_on(checkpoint, rounds, folder))
        # A site has its own copy of the code, and its own idea of the device.
        settings = {
            key: value for key, value in as_table(experiment.settings).items() if key not in CODE_SETTINGS
        }
        common = {"run": run, "settings": settings, "preprocessing": preprocessing.model_dump()}
        sites = Sites(link, list(surveys), wait, common, reporter)
        deployed = resumed(DeployedRun(experiment, sites, sizes, folder), checkpoint)
        reporter.start(describe(experiment, deployed.engine), deployed.round, rounds)
        (result,) = fit([deployed], reporter)
        write_report([result], folder / files.REPORT)
    if deployed.failure:
        raise Diverged(deployed.failure)
    return result


def _going_on(checkpoint: Checkpoint | None, rounds: int, folder: Path) -> dict[str, Any]:
    if checkpoint is None:
        return {"rounds": rounds}
    if rounds < len(checkpoint.history):
        raise InputError(
            f"rounds is {rounds:,}, but the run in {folder} has already done {len(checkpoint.history):,}."
        )
    return {"rounds": rounds, "lr_schedule": checkpoint.settings["lr_schedule"]}


def _survey(plan: Plan, link: Link, fields: Mapping[str, Any], wait: float) -> dict[int, Survey]:
    """By node, in the order of the plan's sites. All are needed, since the scaling depends on all."""
    found: dict[str, tuple[int, Survey]] = {}
    asked: set[int] = set()
    strangers, end = 0, time.monotonic() + wait
    while len(found) < len(plan.sites) and (left := end - time.monotonic()) > 0:
        if not (fresh := link.nodes() - asked):
            time.sleep(min(left, SECONDS_BETWEEN_LOOKS))
            continue
        asked |= fresh
        for node, answer in link.ask(dict.fromkeys(fresh, Message(fields)), wait).items():
            strangers += answer is not None and answer.fields == STRANGER.fields
            if survey := _read(answer, plan):
                if survey.site in found:
                    raise RunError(f"Two nodes say that they are the site {quoted(survey.site)}.")
                found[survey.site] = node, survey
        if len(asked) - strangers >= len(plan.sites) and not link.nodes() - asked:
            break
    if absent := [site for site in plan.sites if site not in found]:
        raise RunError(_absence(absent, len(asked) - len(found), fields["resumes"]))
    return dict(found[site] for site in plan.sites)


def _read(answer: Message | None, plan: Plan) -> Survey | None:
    try:
        survey = Survey.model_validate(answer and answer.fields)
    except ValidationError:
        return None
    return survey if survey.site in plan.sites and is_whole(survey, plan) else None


def _absence(sites: Sequence[str], failures: int, resumes: bool) -> str:
    failed = (
        f" Nodes that failed, were silent or are no site of this app, whose own logs say why: {failures:,}."
        * bool(failures)
    )
    other = (
        " The folder holds a run already, which resumes only at the same path and with the same app."
        * resumes
    )
    return f"A run needs every site at its start, and these are missing: {listed(sites, 40)}.{failed}{other}"
