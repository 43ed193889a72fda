"""What a Flower app holds of an experiment: its settings and the form of its table, without any rows."""

import hashlib
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ValidationError

from widefed.config.settings import AT_SITES, Settings, read_settings, short_name
from widefed.config.toml import as_table
from widefed.data.layout import format_of
from widefed.data.preprocessing import CategoryColumn, Preprocessing, TableInputs, Target
from widefed.data.reading import names_in
from widefed.data.records import listed, natural_order
from widefed.data.tables.identifiers import Naming, naming_of
from widefed.data.tables.table import fold
from widefed.deployment.categories import MISSING, categories_of_data, categories_of_public
from widefed.errors import InputError, one_line
from widefed.federated.resolved_config import ResolvedConfig
from widefed.io.paths import anchored
from widefed.parts import Positive
from widefed.reporter import Reporter
from widefed.setup.file_data import FileData, from_files
from widefed.setup.partitioning import DEFAULT_TEST_SHARE
from widefed.version import __version__

PLAN = "plan.json"
CODE_SETTINGS = ("model", "loss", "algorithm")

_SIMULATED = "real sites have their own speeds and failures. To bound a round's time, set wait"
_PERSONAL = "personal models would have to be saved and scored at the sites"
REFUSED = {
    **dict.fromkeys(
        ("faults", "client_dropout", "speed", "bandwidth", "work_factor", "deadline", "stragglers"),
        _SIMULATED,
    ),
    **dict.fromkeys(("partition", "partition_seed"), "each site has its own rows already"),
    "test": "the server holds no rows. Each site holds test_share of its own out",
    "finetune": _PERSONAL,
    "watch": "it needs every client's weights at every step",
    "compress": "updates travel whole, so it would cost accuracy and save nothing",
    "privacy": "its ε rests on nobody seeing who takes part in a round, and a network shows that",
}


class Plan(BaseModel):
    version: str
    key: str  # Tells this app's state at a site from any other's.
    settings: dict[str, Any]
    sites: list[str]
    wait: Positive
    form: Preprocessing
    is_fitted: bool  # On public rows. Otherwise `form` names the columns and classes, and has no statistics.
    categories: dict[str, tuple[str, ...]]  # By column, all that a site may count.

    @classmethod
    def read(cls, app: Path) -> Self:
        try:
            plan = cls.model_validate_json((app / PLAN).read_bytes())
        except (OSError, ValidationError) as error:
            raise InputError(
                f"{app / PLAN} is damaged, unreadable or from another widefed ({one_line(error)}). Write the "
                "app again with widefed deploy."
            ) from None
        if plan.version != __version__:
            raise InputError(f"The app was made by widefed {plan.version}, and this is {__version__}.")
        return plan.model_copy(update={"settings": plan.settings | anchored(plan.code, app)})

    @property
    def code(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if key in CODE_SETTINGS}

    @property
    def identity(self) -> str:
        """It changes with any edit of the plan, but not with where Flower unpacks it."""
        settings = self.settings | {key: short_name(value) for key, value in self.code.items()}
        return hashlib.sha256(
            self.model_copy(update={"settings": settings}).model_dump_json().encode()
        ).hexdigest()

    @property
    def table(self) -> TableInputs:
        assert isinstance(self.form.inputs, TableInputs)
        return self.form.inputs

    def settings_with(self, changes: Mapping[str, Any]) -> Settings:
        return read_settings({**self.settings, **changes})


def require_wait(seconds: float) -> None:
    if not 0 < seconds < np.inf:
        raise InputError(f"wait should be a number of seconds above 0 (got {seconds}).")


def require_deployable(settings: Settings, config: ResolvedConfig) -> None:
    for refusal in _refusals(settings, config):
        raise InputError(refusal)


def _refusals(settings: Settings, config: ResolvedConfig) -> Iterator[str]:
    for name, reason in REFUSED.items():
        if getattr(settings, name) != Settings.model_fields[name].default:
            yield f"{name} does not deploy: {reason}."
    reasons = {
        _PERSONAL: config.clients_keep_models,
        "a Flower round waits for its sites, and this does not": config.strategy.is_asynchronous,
        "asking the best bidder for its model would take a second exchange": config.algorithm.has_own("bid"),
    }
    for reason in filter(reasons.get, reasons):
        yield f"{config.algorithm_name} does not deploy: {reason}."
    if not from_files(settings, {}) or format_of(Path(settings.data)) != "table":
        yield (
            "Only tables deploy. Set data to one with the sites' columns and every class. Its rows may be "
            "made up."
        )


def make_plan(settings: Settings, sites: Sequence[str], wait: float, reporter: Reporter) -> Plan:
    """`data` is read for its columns, categories and classes, and by default for the sites' names."""
    records, outline, public, settings = FileData({}, reporter).read(settings)
    if len(set(sites)) < len(sites):
        raise InputError("sites names a site twice.")
    names = natural_order(sites or outline.names or ())
    if not names:
        raise InputError("Name the sites, as in --sites north,south, or give data with a client_column.")
    if settings.clients not in (None, len(names)):
        raise InputError(f"clients is {settings.clients:,}, and there are {len(names):,} sites.")
    rows = np.flatnonzero(~records.tested)
    inputs = public.inputs if public else records.features.fit(rows, settings.scale != "none")
    assert isinstance(inputs, TableInputs)
    _require_no_identifier_among(inputs, settings)
    categories = categories_of_public(inputs) if public else categories_of_data(records)
    share = DEFAULT_TEST_SHARE if settings.test_share is None else settings.test_share
    settings = settings.changed(
        data=AT_SITES, public=None, clients=len(names), test_share=share, executor="reference"
    )
    return Plan(
        version=__version__,
        key=secrets.token_hex(8),
        settings=as_table(settings),
        sites=names,
        wait=wait,
        form=public or _bare(inputs, records.targets.fit(outline.train.rows, False)),
        is_fitted=public is not None,
        categories=categories,
    )


def _require_no_identifier_among(inputs: TableInputs, settings: Settings) -> None:
    """A few made-up rows cannot show that a column such as patient_id repeats or numbers the sites' rows."""
    wanted = {fold(name) for name in (*names_in(settings.numeric), *names_in(settings.categorical))}
    for name in (each.name for each in inputs.columns):
        if naming_of(name) is Naming.INDIVIDUAL_ID and fold(name) not in wanted:
            raise InputError(
                f"{name!r} is named like an identifier, and would be an input at the sites. Name it in group "
                "if rows that share it belong together, or else in drop."
            )


def describe_listing(plan: Plan) -> list[str]:
    """All the text that the app takes from the cells of the operator's table, apart from the sites' names."""
    lists = {**plan.categories, plan.form.target.name: plan.form.target.classes or ()}
    return [
        f"The app lists these values of {name!r}, which every site can read: {listed(shown, len(shown))}."
        for name, values in lists.items()
        if (shown := [each for each in values if each != MISSING])
    ]


def _bare(inputs: TableInputs, target: Target) -> Preprocessing:
    columns = tuple(
        CategoryColumn(name=each.name, categories=(MISSING,), shares=(1.0,))
        if isinstance(each, CategoryColumn)
        else each.model_copy(update={"mean": 0.0, "deviation": 1.0, "missing_share": 0.0})
        for each in inputs.columns
    )
    return Preprocessing(inputs=inputs.model_copy(update={"columns": columns}), target=target)
