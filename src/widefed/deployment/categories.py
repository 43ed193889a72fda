"""The categories that the operator lists in an app. Sites refer to them by position, and send no others."""

import numpy as np

from widefed.data.preprocessing import CategoryColumn, Preprocessing, TableInputs
from widefed.data.records import Records, natural_order
from widefed.data.tables.columns import Column
from widefed.data.tables.encoding import TableFeatures
from widefed.data.tables.identifiers import NameHint, name_hint
from widefed.errors import InputError

MISSING = ""  # An empty cell, which is always a category.
# A value in fewer rows than this, all at one site, may be a person with several visits.
MIN_CATEGORY_ROWS = 10
# In a column with this many different values, any value that occurs at one site only may be a person.
MANY_VALUES = 20
MIN_PEOPLE = 10  # A column with fewer different or rare values is not taken for a list of people.


def listed_categories(records: Records, public: Preprocessing | None) -> dict[str, tuple[str, ...]]:
    """By column. Rows that are not public may be real, so columns that could identify people are refused."""
    if public:
        assert isinstance(public.inputs, TableInputs)
        return {c.name: c.categories for c in public.inputs.columns if isinstance(c, CategoryColumn)}
    assert isinstance(records.features, TableFeatures)
    categories = {}
    for column in records.features.columns:
        if column.levels is not None:
            _require_anonymous(column, records)
            categories[column.name] = tuple(natural_order({MISSING, *column.levels}))
    return categories


def _require_anonymous(column: Column, records: Records) -> None:
    assert column.levels is not None
    present = np.array([level != MISSING for level in column.levels])
    counts = np.bincount(column.values, minlength=len(present))
    is_rare = counts == 1
    if records.owners is not None and len(records.clients or ()) > 1:
        values_by_site = np.unique([column.values, records.owners], axis=1)[0]
        at_one_site = np.bincount(values_by_site, minlength=len(present)) == 1
        is_rare |= at_one_site & ((counts < MIN_CATEGORY_ROWS) | (present.sum() >= MANY_VALUES))
    distinct, rare, rows = int(present.sum()), int(is_rare[present].sum()), int(counts[present].sum())
    naming = name_hint(column.name)
    if (
        naming is NameHint.INDIVIDUAL_ID
        or (naming is NameHint.INDIVIDUAL and rare > distinct / 2)
        or (naming and distinct >= MIN_PEOPLE)
    ):
        reason = "is named like an identifier"
    elif rare >= MIN_PEOPLE and rare > distinct / 2:
        reason = "holds mostly rare values, as names or notes would"
    else:
        return
    raise InputError(
        f"The column {column.name!r} {reason} ({distinct:,} different values in {rows:,} rows), and the app "
        "would list them for every site to read. Name it in drop or group. If its values are not secret, "
        "give a table with all of them as public."
    )
