"""The counts and sums that a site sends once, from which the server fits what it would on the pooled rows."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, FiniteFloat

from widefed.data.federation import Indices
from widefed.data.preprocessing import CategoryColumn, NumberColumn, Preprocessing
from widefed.data.records import Records, usable_deviation
from widefed.data.tables.encoding import MOST_FEATURES, UNSEEN, TableFeatures, places_among
from widefed.deployment.categories import MISSING
from widefed.deployment.plan import Plan
from widefed.errors import InputError
from widefed.setup.file_data import scalings

MOST_ROWS = 10**9
# The operator is told when this share of a site's training rows has a category that the app does not list.
NOTABLE_SHARE = 0.05
Rows = Annotated[int, Field(ge=0, le=MOST_ROWS)]


class Sums(BaseModel):
    """Of the n values that are not missing: Σx, and Σ(x − mean)² about their own mean."""

    count: Rows
    total: FiniteFloat
    squares: Annotated[FiniteFloat, Field(ge=0)]

    @classmethod
    def of(cls, values: NDArray[Any]) -> Self:
        known = values[~np.isnan(values)]
        return cls(count=len(known), total=known.sum(), squares=len(known) * known.var() if len(known) else 0)


class Survey(BaseModel):
    """Its only text is the plan's own: the names of a site and of columns."""

    site: str
    sizes: tuple[Annotated[Rows, Field(ge=1)], Rows, Rows]  # For each of SPLITS.
    numbers: dict[str, Sums] = {}
    categories: dict[str, list[Rows]] = {}  # A count for each that the plan lists, in its order.
    unlisted: dict[str, Rows] = {}  # The rows that have none of those.
    target: Sums | None = None


def _standardises_target(plan: Plan) -> bool:
    return not plan.form.target.labels and scalings(plan.settings_with({}))[1]


def statistics(plan: Plan, records: Records, training: Indices) -> dict[str, Any]:
    """The fields of a `Survey` that describe a site's training rows."""
    assert isinstance(records.features, TableFeatures)
    numbers, categories, unlisted = {}, {}, {}
    for form, column in zip(plan.table.columns, records.features.columns, strict=True):
        values = column.values[training]
        if column.levels is not None:
            known = plan.categories[form.name]
            places = places_among(column.levels, known, plan.table.letter_case)[values]
            categories[form.name] = np.bincount(places[places != UNSEEN], minlength=len(known)).tolist()
            unlisted[form.name] = int((places == UNSEEN).sum())
        elif not plan.is_fitted:
            numbers[form.name] = Sums.of(values)
    if plan.is_fitted:
        return {"unlisted": unlisted}
    target = Sums.of(records.targets.values[training]) if _standardises_target(plan) else None
    return {"numbers": numbers, "categories": categories, "unlisted": unlisted, "target": target}


def is_whole(survey: Survey, plan: Plan) -> bool:
    def has(column: NumberColumn | CategoryColumn) -> bool:
        if isinstance(column, CategoryColumn):
            return len(survey.categories.get(column.name, ())) == len(plan.categories[column.name])
        return column.name in survey.numbers

    return survey.unlisted.keys() == plan.categories.keys() and (
        plan.is_fitted
        or (all(map(has, plan.table.columns)) and bool(survey.target) == _standardises_target(plan))
    )


def unlisted_notes(surveys: Sequence[Survey]) -> list[str]:
    return [
        f"At the site {survey.site!r}, {count:,} of {survey.sizes[0]:,} training rows have a value of "
        f"{column!r} that the app does not list, and count as average in that column."
        for survey in surveys
        for column, count in survey.unlisted.items()
        if count >= NOTABLE_SHARE * survey.sizes[0]
    ]


def pooled_moments(sites: Sequence[Sums]) -> tuple[float, float]:
    """Σ(x − mean)² = Σ_k [squares_k + n_k(mean_k − mean)²]."""
    sites = [each for each in sites if each.count]
    if not (count := sum(each.count for each in sites)):
        return 0.0, 1.0
    mean = math.fsum(each.total for each in sites) / count
    squares = math.fsum(each.squares + each.count * (each.total / each.count - mean) ** 2 for each in sites)
    return mean, usable_deviation(mean, math.sqrt(squares / count))


def fitted(plan: Plan, surveys: Sequence[Survey]) -> Preprocessing:
    if plan.is_fitted:
        return plan.form
    rows, target = sum(each.sizes[0] for each in surveys), plan.form.target
    columns = tuple(
        _categories(column.name, plan.categories[column.name], surveys)
        if isinstance(column, CategoryColumn)
        else _numbers(column, [each.numbers[column.name] for each in surveys], rows)
        for column in plan.table.columns
    )
    if (width := sum(each.width for each in columns)) > MOST_FEATURES:
        widest = max(columns, key=lambda each: each.width).name
        raise InputError(
            f"The sites' columns make {width:,} inputs, and the limit is {MOST_FEATURES:,}. Drop {widest!r}."
        )
    if _standardises_target(plan):
        mean, deviation = pooled_moments([each.target for each in surveys if each.target])
        target = target.model_copy(update={"mean": (mean,), "deviation": (deviation,)})
    return Preprocessing(inputs=plan.table.model_copy(update={"columns": columns}), target=target)


def _numbers(column: NumberColumn, sites: Sequence[Sums], rows: int) -> NumberColumn:
    mean, deviation = pooled_moments(sites)
    missing = rows - sum(each.count for each in sites)
    return column.model_copy(update={"mean": mean, "deviation": deviation, "missing_share": missing / rows})


def _categories(name: str, known: Sequence[str], surveys: Sequence[Survey]) -> CategoryColumn:
    """Those that some site trains on. Shares are of the listed rows, so an unlisted one is their mean."""
    counts = np.sum([each.categories[name] for each in surveys], axis=0)
    if not counts.any():  # Then the input is 0 in every row.
        return CategoryColumn(name=name, categories=(MISSING,), shares=(1.0,))
    seen = np.flatnonzero(counts).tolist()
    return CategoryColumn(
        name=name, categories=tuple(known[place] for place in seen), shares=tuple(counts[seen] / counts.sum())
    )
