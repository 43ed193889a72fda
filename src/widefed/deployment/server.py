"""The server of a deployed run. It holds no rows, and writes an ordinary run folder."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from widefed.config.settings import CODE_KEYS
from widefed.config.toml import as_table
from widefed.data.federation import Indices
from widefed.data.preprocessing import Preprocessing
from widefed.deployment.messages import NOT_A_SITE, Message, Transport
from widefed.deployment.placeholder import placeholder_federation
from widefed.deployment.plan import Plan, require_wait
from widefed.deployment.private.server_budgets import PrivateExperiment
from widefed.deployment.private.server_scores import NoisyScores
from widefed.deployment.remote import RemoteSites
from widefed.deployment.run import DeployedRun
from widefed.deployment.secure.run import SecureRun
from widefed.deployment.site_statistics import SiteStatistics, fit_preprocessing, unlisted_notes
from widefed.errors import Diverged, InputError, RunError
from widefed.federated.experiment import Experiment
from widefed.io import folder as files
from widefed.io.checkpoint import Checkpoint, read_checkpoint
from widefed.io.result import RunRecord
from widefed.io.resume import resumed
from widefed.reporter import Reporter
from widefed.setup.data_provider import FixedDataProvider
from widefed.setup.device import repeatable
from widefed.setup.prepare import prepare
from widefed.text import count, listed, quoted
from widefed.trainer import describe, fit

CPU = torch.device("cpu")
NODE_POLL_SECONDS = 1.0


def server_experiment(
    plan: Plan, preprocessing: Preprocessing, sizes: Indices, notes: Sequence[str] = (), **changes: Any
) -> Experiment:
    """`sizes` has a row for each site, and a column for each of SPLITS. Call this inside `repeatable`."""
    notes = [f"The rows stayed at {count(len(plan.sites), 'site')} ({listed(plan.sites)}).", *notes]
    provider = FixedDataProvider(partial(placeholder_federation, plan, preprocessing, sizes, notes))
    return prepare(plan.settings_with(device="cpu", **changes), {}, provider)


def serve(
    plan: Plan, transport: Transport, folder: Path, rounds: int, wait: float, reporter: Reporter
) -> RunRecord:
    """Start a run in `folder`, or resume the one that it holds."""
    from widefed.report.run_report import write_report  # Plotting is slow to import.

    plan.settings_with(rounds=rounds)  # Validate it before any site is asked.
    require_wait(wait)
    if not files.holds_a_run(folder):
        files.require_unused(folder)
    with files.sole_writer(folder), files.explaining_write_errors(folder), repeatable(CPU):
        checkpoint = read_checkpoint(folder / files.CHECKPOINT) if files.holds_a_run(folder) else None
        run_key = f"{plan.identity} {folder.resolve()}"
        reporter.info(f"Waiting up to {wait:g} s for the sites {listed(plan.sites)}.")
        nodes, statistics = zip(*_find_sites(plan, transport, run_key, bool(checkpoint), wait), strict=True)
        preprocessing = fit_preprocessing(plan, statistics)
        sizes = np.array([each.sizes for each in statistics])
        notes = unlisted_notes(statistics)
        for note in notes:
            reporter.warning(note)
        changes = _resume_settings(checkpoint, rounds, folder) if checkpoint else {}
        reports = [each.budget for each in statistics if each.budget]
        if privacy := plan.dp_sgd:  # Each site has found its own noise. The run's settings give the largest.
            changes["privacy"] = str(replace(privacy, noise=max(each.steps.noise for each in reports)))
        experiment = server_experiment(plan, preprocessing, sizes, notes, rounds=rounds, **changes)
        kind, noisy_scores = SecureRun if plan.secure_aggregation else DeployedRun, None
        if privacy:
            experiment = PrivateExperiment.of(experiment, reports, kind.fewest_sites)
            noisy_scores = NoisyScores(experiment, plan.settings["rounds"])
            if not checkpoint:
                _require_budgets(experiment)
        # A site has its own copy of the code, at another path.
        settings = {k: value for k, value in as_table(experiment.settings).items() if k not in CODE_KEYS}
        common = {"run": run_key, "settings": settings, "preprocessing": preprocessing.model_dump()}
        sites = RemoteSites(transport, list(nodes), wait, common, reporter, noisy_scores)
        run = resumed(kind(experiment, sites, folder), checkpoint)
        reporter.start(describe(experiment, run.engine), run.round, rounds)
        (result,) = fit([run], reporter)
        write_report([result], folder / files.REPORT)
    if run.failure:
        raise Diverged(run.failure)
    return result


def _require_budgets(experiment: PrivateExperiment) -> None:
    spending = experiment.budgets.at_start()
    if experiment.budgets.are_spent(spending):
        spent = [
            name
            for name, left in zip(experiment.federation.names, spending.has_budget, strict=True)
            if not left
        ]
        raise RunError(
            f"These sites have no privacy budget left for this app: {listed(spent, 40)}. All the runs of an "
            "app share its epsilon, and a site may also have a limit of its own."
        )


def _resume_settings(checkpoint: Checkpoint, rounds: int, folder: Path) -> dict[str, Any]:
    if rounds < (done := len(checkpoint.history)):
        raise InputError(f"rounds is {rounds:,}, but the run in {folder} has already done {done:,}.")
    return {"lr_schedule": checkpoint.settings["lr_schedule"]}


def _find_sites(
    plan: Plan, transport: Transport, run_key: str, resumes: bool, wait: float
) -> list[tuple[int, SiteStatistics]]:
    """Each site's node and statistics, in the plan's order. The scaling depends on all, so all must reply."""
    request = Message({"task": "survey", "run": run_key, "resumes": resumes})
    found: dict[str, tuple[int, SiteStatistics]] = {}
    asked: set[int] = set()
    other_nodes = 0
    deadline = time.monotonic() + wait
    while len(found) < len(plan.sites) and (left := deadline - time.monotonic()) > 0:
        if not (new := transport.online_nodes() - asked):
            time.sleep(min(left, NODE_POLL_SECONDS))
            continue
        asked |= new
        for node, reply in transport.send_and_receive(dict.fromkeys(new, request), wait).items():
            if reply and reply.fields == NOT_A_SITE.fields:
                other_nodes += 1
            elif reply and (statistics := SiteStatistics.parse(reply.fields, plan)):
                if statistics.site in found:
                    raise RunError(f"Two nodes say that they are the site {quoted(statistics.site)}.")
                found[statistics.site] = node, statistics
        if len(asked) - other_nodes >= len(plan.sites) and not transport.online_nodes() - asked:
            break
    if absent := [site for site in plan.sites if site not in found]:
        problem = f"A run needs every site at its start, and these are missing: {listed(absent, 40)}."
        if failed := len(asked) - len(found):
            problem += (
                f" See the logs of the {count(failed, 'node')} that did not reply as a site of this app."
            )
        if resumes:
            problem += (
                " The folder already holds a run, which resumes only at the same path with the same app."
            )
        raise RunError(problem)
    return [found[site] for site in plan.sites]
