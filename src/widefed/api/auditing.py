"""Showing what a run reveals about its data."""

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
from widefed.config.toml import one_run_settings
from widefed.engine.weight_memory import borrowing_model
from widefed.io import folder as files
from widefed.ranks import require_alone
from widefed.setup.device import find_device, repeatable
from widefed.studies.audit.result import AuditResult
from widefed.studies.audit.study import Auditor, Options


@showing_settings(run_keywords())
@borrowing_model
def audit(
    config: PathLike | None = None,
    *,
    references: int | None = None,
    examples: int | None = None,
    iterations: int | None = None,
    restarts: int | None = None,
    out: PathLike | None = None,
    progress: Progress = True,
    **settings: Unpack[RunSettings],
) -> AuditResult:
    """Simulate a run, rebuild examples from its updates, and infer membership from its final model.

    With `privacy`, the same attacks are also made on the same settings without it. `log` is ignored.

    Args:
        config: A TOML file of settings, or a run's folder. Keywords override it.
        references: How many reference models to train for membership inference (default 20, or fewer for a
            long run). Each costs as much as the run.
        examples: How many examples to rebuild in each case, at least (default 4).
        iterations: The optimiser's steps for each reconstruction (default: chosen from the shapes).
        restarts: How many random starts each reconstruction gets (default 1).
        out: A new folder for the results, which only you can open. Without it, nothing is written.
        progress: As for `sweep`. After the rounds, the count starts again for the cases of inversion.
        **settings: As for `run`.

    Returns:
        The scores of both attacks, the rebuilt examples, and a verdict.

    Raises:
        InputError: A setting or object cannot be used. Nothing has been trained or written.
        Diverged: The run diverged, so it has no model to audit.
        RunError: The folder could not be written.

    Example:
        >>> import widefed
        >>> audit = widefed.audit(model="linear", rounds=1, references=2, iterations=5, progress=False)
        >>> 0 <= audit.membership.auroc <= 1
        True
    """
    given, objects = split_objects(settings)
    in_file = settings_file(config, settings)
    keywords = {
        "references": references,
        "examples": examples,
        "iterations": iterations,
        "restarts": restarts,
    }
    options = study_options(Options, in_file, keywords)
    require_alone("audit")
    checked = one_run_settings(in_file, given, config)
    folder = unused_folder(out)
    with reporting(progress) as reporter, repeatable(find_device(checked)):
        auditor = Auditor(checked, options, objects, reporter)
        if folder:
            files.make_private_folder(folder)
        with claiming(folder):
            record, inversion = auditor.audit()
            if folder:
                from widefed.studies.audit.report import write_audit_files  # Plotting is slow to import.

                with files.explaining_write_errors(folder):
                    write_audit_files(record, inversion, folder)
    return AuditResult(record.summary(), folder, inversion)
