"""Experiments on wide networks."""

import json
from itertools import chain
from typing import Any

from widefed.api.arguments import PathLike, Progress, claiming, reporting, settings_file, unused_folder
from widefed.config.settings import Settings
from widefed.config.toml import overlay
from widefed.io import folder as files
from widefed.io.tables import to_csv
from widefed.ranks import require_alone
from widefed.research.flow.result import RESULTS_TABLE, FlowResult
from widefed.research.flow.settings import read_flow_settings
from widefed.setup.device import find_device, repeatable
from widefed.version import __version__


def flow(
    experiment: str,
    config: PathLike | None = None,
    *,
    out: PathLike | None = None,
    progress: Progress = True,
    **settings: Any,
) -> FlowResult:
    """Run one of the experiments of `widefed flow`, such as "teacher-student".

    Args:
        experiment: The experiment's name.
        config: A TOML file of its settings. Keywords override it.
        out: A new folder for the results and the report. Without it, nothing is written.
        progress: As for `sweep`.
        **settings: The experiment's flags, as keywords.
    """
    require_alone("flow")
    checked = read_flow_settings(experiment, overlay(settings_file(config, settings), settings))
    folder = unused_folder(out)
    # Plotting and statistics are slow to import.
    from widefed.report.page import Report, Section, write_page
    from widefed.report.run_report import settings_table
    from widefed.research.flow.experiment import FlowContext, run_experiment

    device = find_device(Settings(device=checked.device))
    with reporting(progress) as reporter, repeatable(device), claiming(folder):
        findings = run_experiment(experiment, checked, FlowContext(device, reporter))
        used = checked.model_dump(exclude_none=True) | {"device": device.type}
        summary = {"format": files.FORMAT, "experiment": experiment, "settings": used, "widefed": __version__}
        summary |= {"findings": findings.sentences, "cautions": findings.cautions, **findings.summary}
        summary = json.loads(json.dumps(summary), parse_constant=lambda _: None)  # JSON has no NaN.
        shown = {key: ", ".join(map(str, each)) for key, each in used.items() if isinstance(each, list)}
        last = Section("Settings", "", table=settings_table(used | shown), is_result=False)
        finding, *details = findings.sentences
        title = str(checked.__doc__).rstrip(".")
        report = Report(
            title, finding, details, lambda: chain(findings.sections(), [last]), findings.cautions
        )
        if folder:
            with files.explaining_write_errors(folder):
                files.write_whole(folder / RESULTS_TABLE, to_csv(findings.results))
                files.write_json(folder / files.FLOW, summary)
                write_page(folder / files.REPORT, report)
    return FlowResult(findings.results, summary, folder, report)
