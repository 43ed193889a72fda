"""The categories that the operator lists in an app. Sites refer to them by position, and send no others."""

import numpy as np

from widefed.data.preprocessing import CategoryColumn, TableInputs
from widefed.data.records import Records, natural_order
from widefed.data.tables.columns import Column
from widefed.data.tables.encoding import TableFeatures
from widefed.data.tables.identifiers import Naming, naming_of
from widefed.errors import InputError

MISSING = ""
# A value in fewer rows than this, all at one site, may be a person with several visits.
FEWEST_ROWS_OF_A_CATEGORY = 10
# So may any value at one site, in a column with this many.
MANY_VALUES = 20
FEWEST_PEOPLE = 10


def categories_of_public(fitted: TableInputs) -> dict[str, tuple[str, ...]]:
    return {each.name: each.categories for each in fitted.columns if isinstance(each, CategoryColumn)}


def categories_of_data(records: Records) -> dict[str, tuple[str, ...]]:
    """These rows may be real, and every site reads the app. An empty cell is always a category."""
    assert isinstance(records.features, TableFeatures)
    found = {}
    for column in records.features.columns:
        if column.levels is not None:
            _require_anonymous(column, records)
            found[column.name] = tuple(natural_order({MISSING, *column.levels}))
    return found


def _require_anonymous(column: Column, records: Records) -> None:
    assert column.levels is not None
    present = np.array([level != MISSING for level in column.levels])
    counts = np.bincount(column.values, minlength=len(present))
    is_rare = counts == 1
    if records.owners is not None and len(records.clients or ()) > 1:
        values_by_site = np.unique([column.values, records.owners], axis=1)[0]
        at_one_site = np.bincount(values_by_site, minlength=len(present)) == 1
        is_rare |= at_one_site & ((counts < FEWEST_ROWS_OF_A_CATEGORY) | (present.sum() >= MANY_VALUES))
    distinct, rare, rows = int(present.sum()), int(is_rare[present].sum()), int(counts[present].sum())
    naming = naming_of(column.name)
    if (
        naming is Naming.INDIVIDUAL_ID
        or (naming is Naming.INDIVIDUAL and rare > distinct / 2)
        or (naming and distinct >= FEWEST_PEOPLE)
    ):
        reason = "is named like an identifier"
    elif rare >= FEWEST_PEOPLE and rare > distinct / 2:
        reason = "holds mostly rare values, as names or notes would"
    else:
        return
    raise InputError(
        f"The column {column.name!r} {reason} ({distinct:,} different values in {rows:,} rows), and the app "
        "would list them for every site to read. Name it in drop or group. If its values are no secret, "
        "give a table with all of them as public."
    )
