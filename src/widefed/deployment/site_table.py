"""Reading a site's own file with the plan's columns, and splitting it as a simulation would."""

from dataclasses import replace
from pathlib import Path

from widefed.config.settings import Settings
from widefed.data.federation import Federation, Source
from widefed.data.reading import names_in
from widefed.data.records import Records
from widefed.data.tables.encoding import renumbered
from widefed.data.tables.formats import open_table
from widefed.data.tables.training import read_tables
from widefed.deployment.plan import Plan
from widefed.errors import InputError
from widefed.setup.file_data import read_options
from widefed.setup.partitioning import federate
from widefed.text import listed, quoted

# Sums and updates over fewer rows come close to revealing the rows.
MIN_TRAINING_ROWS = 10


class NotASite(InputError):
    """This node is not one of the app's sites."""


def read_site(plan: Plan, settings: Settings, site: str, path: Path) -> tuple[Records, Federation]:
    """The federation names every site, but has rows for this one only. They are not yet encoded."""
    if site not in plan.sites:
        raise NotASite(f"This node is the site {quoted(site)}, and the app's are {listed(plan.sites, 40)}.")
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    reading = read_options(settings)
    column = reading.client_column
    if column and not open_table(path, [plan.form.target.name], reading).find(column):
        column = None
    ignored = [*names_in(reading.drop), *plan.table.identifiers]
    # The plan's group applies. If it has none, this file may show one, but not among the model's inputs.
    inputs = ",".join([*names_in(reading.numeric), *(each.name for each in plan.table.columns)])
    reading = replace(reading, client_column=column, drop=None, numeric=inputs)
    records = read_tables({site: path}, {}, reading, plan.table, ignored)
    if records.clients != [site]:
        raise InputError(
            f"{path} should hold the rows of {quoted(site)} alone, and its {column!r} names "
            f"{listed(records.clients or ())}."
        )
    if (classes := plan.form.target.classes) is not None and records.targets.classes is not None:
        targets, extra = renumbered(records.targets, classes, plan.table.letter_case)
        if extra is not None:
            raise InputError(f"{path} has the class {quoted(extra)}, but the app's are {listed(classes)}.")
        records = replace(records, targets=targets)
    own = records.without_inputs().train
    train = own.regroup([own.rows if name == site else own.rows[:0] for name in plan.sites])
    source = Source(train, names=plan.sites, class_names=records.targets.classes, groups=records.groups)
    federation = federate(source, settings, wants_test=False, is_whole=False)[0]
    if (rows := len(federation.train)) < MIN_TRAINING_ROWS:
        raise InputError(
            f"{path} leaves {rows} rows to train on, and a site needs {MIN_TRAINING_ROWS} to hide them in "
            "sums."
        )
    return records, federation
