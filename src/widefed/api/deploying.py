"""Turning an experiment into a Flower app."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from widefed.api.arguments import Progress, reporting, settings_file, split_objects
from widefed.api.keywords import DeploySettings
from widefed.api.setting_types import PathLike
from widefed.api.signatures import run_keywords, showing_settings
from widefed.config.toml import one_run_settings
from widefed.data.reading import names_in
from widefed.deployment.app_folder import write_app
from widefed.deployment.deployable import require_deployable
from widefed.deployment.messages import SPLITS
from widefed.deployment.plan import require_wait
from widefed.deployment.planning import describe_listing, make_plan
from widefed.deployment.secure.requirements import require_hidden_sites, require_only_sums
from widefed.deployment.server import CPU, server_experiment
from widefed.deployment.site_data import MIN_TRAINING_ROWS
from widefed.engine.weight_memory import borrowing_model
from widefed.errors import InputError
from widefed.ranks import require_alone
from widefed.setup.device import repeatable
from widefed.setup.factory import Factory
from widefed.setup.model_defaults import with_model_defaults
from widefed.setup.resolve import resolve_config

DEFAULT_WAIT = 600.0


@showing_settings(run_keywords(with_objects=False))
@borrowing_model
def deploy(
    config: PathLike | None = None,
    *,
    out: PathLike,
    sites: str | Sequence[str] | None = None,
    wait: float | None = None,
    secure_aggregation: bool = False,
    progress: Progress = True,
    **settings: Unpack[DeploySettings],
) -> list[str]:
    """Write a Flower app that trains on real sites, and return the sites' names.

    `data` shows the sites' columns or shapes, and lists their categories and classes. An app cannot hold
    Python objects, so name your own code as file.py:name.

    Args:
        config: A TOML file of settings. Keywords override it.
        out: A new folder for the app.
        sites: The sites' names (default: the clients of `data`).
        wait: The seconds that a site has for each reply (default 600).
        secure_aggregation: Whether the server learns only the sums of the sites' updates and scores.
        progress: As for `run`. A function is called once, at the end.
        **settings: Those of `run` that deploy.

    Returns:
        The sites' names.

    Raises:
        InputError: A setting cannot be used, or does not deploy. Nothing has been written.

    Example:
        >>> import widefed
        >>> table = "examples/clinics.csv"
        >>> widefed.deploy(data=table, target="readmitted", sites="north,south", out="app", progress=False)
        ['north', 'south']
    """
    require_alone("deploy")
    given, objects = split_objects(settings)
    for key in objects:
        if key != "algorithm" or objects[key]:
            raise InputError(f"{key} cannot be deployed as a Python object. Name a file, or file.py:name.")
    wait = DEFAULT_WAIT if wait is None else wait
    require_wait(wait)
    parsed = one_run_settings(settings_file(config, settings), given, config)
    if parsed.keep == "lowest-loss":  # The file of a table's run has it unasked, and sites cannot use it.
        parsed = parsed.changed(keep=None)
    names = names_in(sites) if isinstance(sites, str | None) else [str(each) for each in sites]
    with reporting(progress) as reporter, repeatable(CPU):
        resolved = resolve_config(parsed, Factory({}))
        require_deployable(parsed, resolved)
        if secure_aggregation:
            require_only_sums(resolved)
        # An algorithm that was given as a table is spelled out, so that its file can be found in it.
        parsed = parsed.changed(algorithm=resolved.algorithm_spelling)
        # An app gives every setting, so a pretrained model could no longer choose the default optimiser.
        parsed = parsed.changed(optimizer=with_model_defaults(parsed, resolved, reads_text=False).optimizer)
        if resolved.dp_sgd:  # Sites then take no schedule from the server, so the app fixes its length.
            parsed = parsed.changed(privacy=str(resolved.dp_sgd), lr_schedule=str(resolved.schedule))
        plan = make_plan(parsed, names, wait, reporter, secure_aggregation)
        # Build the server's experiment now, so that whatever it would refuse is refused before writing.
        sizes = np.full((len(plan.sites), len(SPLITS)), MIN_TRAINING_ROWS)
        # These sizes are made up, so what a step would spend with them must refuse nothing.
        changes: dict[str, Any] = {"privacy": "dp-sgd:noise=1"} if resolved.dp_sgd else {}
        experiment = server_experiment(plan, plan.form, sizes, **changes)
        if secure_aggregation:
            require_hidden_sites(plan, experiment)
        if copied := write_app(plan, Path(out).expanduser()):
            shown = ", ".join(map(str, copied))
            reporter.info(f"The app holds copies of these files, which every site can read: {shown}.")
        for sentence in describe_listing(plan):
            reporter.info(sentence)
    return plan.sites
