"""The counts and sums that each site sends once. From them the server fits the pooled rows' preprocessing."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from widefed.data.federation import Federation
from widefed.data.preprocessing import CategoryColumn, NumberColumn, Preprocessing
from widefed.data.records import Records, usable_deviation
from widefed.data.tables.encoding import MAX_FEATURES, UNSEEN, TableFeatures, indices_among
from widefed.deployment.categories import MISSING
from widefed.deployment.messages import SPLITS
from widefed.deployment.plan import Plan
from widefed.errors import InputError
from widefed.setup.file_data import scalings

MAX_ROWS = 10**9
# The operator is told when this share of a site's training rows has a category that the app does not list.
UNLISTED_WARNING_SHARE = 0.05
RowCount = Annotated[int, Field(ge=0, le=MAX_ROWS)]


class ColumnSums(BaseModel):
    """Over the n values that are not missing: n, Σx, and Σ(x − mean)² about their own mean."""

    count: RowCount
    total: FiniteFloat
    squares: Annotated[FiniteFloat, Field(ge=0)]

    @classmethod
    def of(cls, values: NDArray[Any]) -> Self:
        known = values[~np.isnan(values)]
        return cls(count=len(known), total=known.sum(), squares=len(known) * known.var() if len(known) else 0)


class SiteStatistics(BaseModel):
    """The only text in it comes from the plan: the names of the site and of columns."""

    site: str
    sizes: tuple[Annotated[RowCount, Field(ge=1)], RowCount, RowCount]  # For each of SPLITS.
    numbers: dict[str, ColumnSums] = {}
    categories: dict[str, list[RowCount]] = {}  # A count for each listed category, in the plan's order.
    unlisted: dict[str, RowCount] = {}  # By column, how many rows have a category that is not listed.
    target: ColumnSums | None = None

    @classmethod
    def of(cls, site: str, plan: Plan, records: Records, federation: Federation) -> Self:
        """Describe a site's training rows. If the plan is already fitted, no sums or counts are included."""
        assert isinstance(records.features, TableFeatures)
        rows = np.sort(federation.train.rows)
        train, validation, test = (len(getattr(federation, split) or ()) for split in SPLITS)
        found = cls(site=site, sizes=(train, validation, test))
        for planned, column in zip(plan.table.columns, records.features.columns, strict=True):
            if column.levels is not None:
                known = plan.categories[planned.name]
                codes = indices_among(column.levels, known, plan.table.letter_case)[column.values[rows]]
                found.unlisted[planned.name] = int((codes == UNSEEN).sum())
                if not plan.is_fitted:
                    counts = np.bincount(codes[codes != UNSEEN], minlength=len(known))
                    found.categories[planned.name] = counts.tolist()
            elif not plan.is_fitted:
                found.numbers[planned.name] = ColumnSums.of(column.values[rows])
        if not plan.is_fitted and _standardises_target(plan):
            found.target = ColumnSums.of(records.targets.values[rows])
        return found

    @classmethod
    def parse(cls, fields: Mapping[str, Any], plan: Plan) -> Self | None:
        """None unless a reply's fields are the complete statistics of one of the plan's sites."""
        try:
            found = cls.model_validate(fields)
        except ValidationError:
            return None
        if found.site not in plan.sites or found.unlisted.keys() != plan.categories.keys():
            return None
        if plan.is_fitted:
            return found
        has_columns = all(found._covers(column, plan) for column in plan.table.columns)
        return found if has_columns and bool(found.target) == _standardises_target(plan) else None

    def _covers(self, column: NumberColumn | CategoryColumn, plan: Plan) -> bool:
        if isinstance(column, CategoryColumn):
            return len(self.categories.get(column.name, ())) == len(plan.categories[column.name])
        return column.name in self.numbers


def _standardises_target(plan: Plan) -> bool:
    return not plan.form.target.labels and scalings(plan.settings_with())[1]


def unlisted_notes(sites: Sequence[SiteStatistics]) -> list[str]:
    return [
        f"At the site {each.site!r}, {count:,} of {each.sizes[0]:,} training rows have a value of "
        f"{column!r} that the app does not list, and count as average in that column."
        for each in sites
        for column, count in each.unlisted.items()
        if count >= UNLISTED_WARNING_SHARE * each.sizes[0]
    ]


def pooled_moments(sites: Sequence[ColumnSums]) -> tuple[float, float]:
    """The pooled mean and deviation, from Σ(x − mean)² = Σ_k [squares_k + n_k(mean_k − mean)²]."""
    sites = [each for each in sites if each.count]
    if not (count := sum(each.count for each in sites)):
        return 0.0, 1.0
    mean = math.fsum(each.total for each in sites) / count
    squares = math.fsum(each.squares + each.count * (each.total / each.count - mean) ** 2 for each in sites)
    return mean, usable_deviation(mean, math.sqrt(squares / count))


def fit_preprocessing(plan: Plan, sites: Sequence[SiteStatistics]) -> Preprocessing:
    if plan.is_fitted:
        return plan.form
    target = plan.form.target
    columns = tuple(
        _category_column(column.name, plan.categories[column.name], sites)
        if isinstance(column, CategoryColumn)
        else _number_column(column, sites)
        for column in plan.table.columns
    )
    if (width := sum(each.width for each in columns)) > MAX_FEATURES:
        widest = max(columns, key=lambda each: each.width).name
        raise InputError(
            f"The sites' columns make {width:,} inputs, and the limit is {MAX_FEATURES:,}. Drop {widest!r}."
        )
    if _standardises_target(plan):
        mean, deviation = pooled_moments([each.target for each in sites if each.target])
        target = target.model_copy(update={"mean": (mean,), "deviation": (deviation,)})
    return Preprocessing(inputs=plan.table.model_copy(update={"columns": columns}), target=target)


def _number_column(column: NumberColumn, sites: Sequence[SiteStatistics]) -> NumberColumn:
    sums = [site.numbers[column.name] for site in sites]
    mean, deviation = pooled_moments(sums)
    rows = sum(site.sizes[0] for site in sites)
    missing = rows - sum(each.count for each in sums)
    return column.model_copy(update={"mean": mean, "deviation": deviation, "missing_share": missing / rows})


def _category_column(name: str, known: Sequence[str], sites: Sequence[SiteStatistics]) -> CategoryColumn:
    """Keep the categories that some site trains on. An unlisted value becomes the listed rows' mean."""
    counts = np.sum([each.categories[name] for each in sites], axis=0)
    if not counts.any():  # Then the input is 0 in every row.
        return CategoryColumn(name=name, categories=(MISSING,), shares=(1.0,))
    seen = np.flatnonzero(counts).tolist()
    return CategoryColumn(
        name=name, categories=tuple(known[k] for k in seen), shares=tuple(counts[seen] / counts.sum())
    )
