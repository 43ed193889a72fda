"""Experiments on wide networks."""

import json
from typing import Any, Unpack

from widefed.api.arguments import Progress, claiming, reporting, settings_file, unused_folder
from widefed.api.flow_keywords import AnyFlowSettings
from widefed.api.setting_types import PathLike
from widefed.api.signatures import Keyword, keyword_for, showing_settings
from widefed.config.choices import FlowExperiment
from widefed.config.settings import Settings
from widefed.config.toml import overlay
from widefed.io import folder as files
from widefed.io.tables import to_csv
from widefed.ranks import require_alone
from widefed.research.flow.result import RESULTS_TABLE, FlowResult
from widefed.research.flow.settings import EXPERIMENTS, read_flow_settings
from widefed.setup.device import find_device, repeatable
from widefed.version import __version__


def _keywords_of_all_experiments() -> dict[str, Keyword]:
    """Each setting, with what it means in each experiment that has it."""
    meanings: dict[str, dict[str, list[str]]] = {}
    for experiment, model in EXPERIMENTS.items():
        for name, field in model.model_fields.items():
            meanings.setdefault(name, {}).setdefault(keyword_for(field).description, []).append(experiment)

    def where(experiments: list[str]) -> str:
        return "" if len(experiments) == len(EXPERIMENTS) else f"In {', '.join(experiments)}: "

    return {
        name: Keyword(None, " ".join(where(experiments) + text for text, experiments in texts.items()))
        for name, texts in meanings.items()
    }


@showing_settings(_keywords_of_all_experiments())
def flow(
    experiment: FlowExperiment,
    config: PathLike | None = None,
    *,
    out: PathLike | None = None,
    progress: Progress = True,
    **settings: Unpack[AnyFlowSettings],
) -> FlowResult:
    """Run one of the experiments of `widefed flow`, such as "teacher-student".

    Each experiment takes only its own settings. One that is left out, or is None, is not given.

    Args:
        experiment: The experiment's name.
        config: A TOML file of its settings. Keywords override it.
        out: A new folder for the results and the report. Without it, nothing is written.
        progress: As for `sweep`.
        **settings: The experiment's flags, as keywords.

    Returns:
        The table of results, and the findings as sentences.

    Raises:
        InputError: The experiment is unknown, or a setting cannot be used. Nothing has been written.
        Diverged: A federated run of the experiment diverged.
        RunError: The folder could not be written.

    Example:
        >>> import widefed
        >>> found = widefed.flow("teacher-student", dim=5, teacher=2, widths=[2, 4], steps=50, progress=False)
        >>> found.summary["settings"]["widths"]
        [2, 4]
    """
    require_alone("flow")
    checked = read_flow_settings(experiment, overlay(settings_file(config, settings), settings))
    folder = unused_folder(out)
    # Plotting and statistics are slow to import.
    from widefed.report.page import write_page
    from widefed.research.flow.experiment import FlowContext, Outcome, require_libraries, run_experiment
    from widefed.research.flow.report import flow_report

    require_libraries(experiment)
    device = find_device(Settings(device=checked.device))
    with reporting(progress) as reporter, repeatable(device), claiming(folder):
        findings = run_experiment(experiment, checked, FlowContext(device, reporter))
        used = checked.model_dump(exclude_none=True) | {"device": device.type}
        summary: dict[str, Any] = {
            "format": files.FORMAT,
            "experiment": experiment,
            "settings": used,
            "widefed": __version__,
        }
        summary |= {"findings": findings.sentences, "cautions": findings.cautions, **findings.summary}
        summary = json.loads(json.dumps(summary), parse_constant=lambda _: None)  # JSON has no NaN.
        if folder:
            with files.explaining_write_errors(folder):
                files.write_whole(folder / RESULTS_TABLE, to_csv(findings.results))
                files.write_json(folder / files.FLOW, summary)
                outcome = Outcome(findings.results, summary, findings.drawings, folder)
                write_page(folder / files.REPORT, flow_report(outcome))
    return FlowResult(findings.results, summary, folder, findings.drawings)
