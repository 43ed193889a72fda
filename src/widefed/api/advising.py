"""Advice on settings."""

from pathlib import Path
from typing import Unpack

from widefed.api.arguments import (
    Progress,
    claiming,
    reporting,
    settings_file,
    split_objects,
    study_options,
    unused_folder,
)
from widefed.api.keywords import RunSettings
from widefed.api.setting_types import PathLike
from widefed.api.signatures import run_keywords, showing_settings
from widefed.config.toml import one_run_settings, overlay
from widefed.engine.weight_memory import borrowing_model
from widefed.errors import InputError
from widefed.io import folder as files
from widefed.ranks import require_alone
from widefed.setup.device import find_device, repeatable
from widefed.studies.advise.result import AdviceResult
from widefed.studies.advise.study import Advisor, Options


@showing_settings(run_keywords())
@borrowing_model
def advise(
    config: PathLike | None = None,
    *,
    round_cost: float | None = None,
    beta: float | None = None,
    epsilon: float | None = None,
    out: PathLike | None = None,
    progress: Progress = True,
    **settings: Unpack[RunSettings],
) -> AdviceResult:
    """Measure the problem, run a short pilot, and recommend a learning rate, local steps and an algorithm.

    The settings that you give stay fixed.

    Args:
        config: A TOML file of settings, or a run's folder, whose lr is then tuned. Keywords override it.
        round_cost: What a round of communication costs, in local steps (default 100).
        beta: The β for which the smallest κ is reported (default √2).
        epsilon: The error to count the rounds to (default: a tenth of the initial error).
        out: A new folder for the results. Without it, nothing is written.
        progress: As for `sweep`.
        **settings: As for `run`.

    Returns:
        The recommended settings, the reasons for them, and the pilot's trials.

    Raises:
        InputError: A setting or object cannot be used. Nothing has been trained or written.
        Diverged: Every trial of the pilot diverged.
        RunError: The folder could not be written.

    Example:
        >>> import widefed
        >>> advice = widefed.advise(model="linear", rounds=5, local_steps=2, progress=False)
        >>> advice.recommended["lr"] > 0
        True
    """
    if "callbacks" in settings:
        raise InputError(
            "advise takes no callbacks, because its pilot has only short trials and no whole run. Give them "
            "to run, with the recommended settings."
        )
    given, objects = split_objects(settings)
    in_file = settings_file(config, settings)
    keywords = {"round_cost": round_cost, "beta": beta, "epsilon": epsilon}
    options = study_options(Options, in_file, keywords)
    require_alone("advise")
    has_run = config is not None and files.holds_a_run(Path(config).expanduser())
    # A run's folder records its learning rate even if nobody chose it, and that is what is being asked about.
    fixed = overlay({key: value for key, value in in_file.items() if not (has_run and key == "lr")}, given)
    if has_run and in_file.get("lr") == 0:  # A pilot has nothing to learn from trying that.
        has_run, in_file = False, {key: value for key, value in in_file.items() if key != "lr"}
    checked = one_run_settings(in_file, given, config)
    folder = unused_folder(out)
    with reporting(progress) as reporter, repeatable(find_device(checked)):
        advisor = Advisor(checked, fixed, options, objects, reporter, has_run)
        with claiming(folder):
            result = AdviceResult(advisor.advise().summary(), folder)
            if folder:
                from widefed.studies.advise.folder import write_advice_files  # Plotting is slow to import.

                with files.explaining_write_errors(folder):
                    write_advice_files(result, folder)
    return result
