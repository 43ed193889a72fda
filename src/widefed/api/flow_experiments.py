"""Experiments on wide networks."""

from itertools import chain
from typing import Any

from widefed.api.arguments import PathLike, Progress, claiming, reporting, settings_file, unused_folder
from widefed.config.settings import Settings
from widefed.config.toml import overlay
from widefed.io import folder as files
from widefed.io.tables import to_csv
from widefed.ranks import require_alone
from widefed.research.flow.result import RESULTS_TABLE, FlowResult, without_nan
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
        experiment: Its name.
        config: A TOML file of its settings. Keywords override it.
        out: A new folder for the results and the report. Without it, nothing is written.
        progress: As for `sweep`.
        **settings: The experiment's flags, as keywords.
    """
    require_alone("flow")
    checked = read_flow_settings(experiment, overlay(settings_file(config, settings), settings))
    folder = unused_folder(out)
    # Plotting and statistics are slow to import.
    from widefed.report.page import Section, write_page
    from widefed.report.run_report import settings_table
    from widefed.research.flow.common import Lab, perform

    device = find_device(Settings(device=checked.device))
    with reporting(progress) as reporter, repeatable(device), claiming(folder):
        found = perform(experiment, checked, Lab(device, reporter))
        given = checked.model_dump(exclude_none=True) | {"device": device.type}
        record = {"format": files.FORMAT, "experiment": experiment, "settings": given, "widefed": __version__}
        summary = without_nan(
            record | {"findings": found.sentences, "cautions": found.cautions, **found.figures}
        )
        if folder:
            with files.explaining_write_errors(folder):
                files.write_whole(folder / RESULTS_TABLE, to_csv(found.results))
                files.write_json(folder / files.FLOW, summary)
                shown = {
                    key: ", ".join(map(str, value)) if isinstance(value, list) else value
                    for key, value in given.items()
                }
                sections = chain(found.sections(), [Section("Settings", "", table=settings_table(shown))])
                write_page(
                    folder / files.REPORT,
                    str(checked.__doc__).rstrip("."),
                    found.sentences,
                    sections,
                    found.cautions,
                    {},
                )
    return FlowResult(found.results, summary, folder)
