"""Auditing a run: both attacks on its settings, and if it has privacy, on the same settings without it."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, Field

from widefed.algorithms.privacy import Gaussian
from widefed.config.settings import NONE, Settings
from widefed.config.toml import as_table
from widefed.data.problems import is_problem_name
from widefed.errors import Diverged, InputError
from widefed.io.result import RunRecord
from widefed.parts import Count, Whole
from widefed.reporter import Reporter
from widefed.studies.audit import conclusions
from widefed.studies.audit.inversion.result import Inversion, InversionOptions
from widefed.studies.audit.inversion.study import invert
from widefed.studies.audit.membership.result import Membership
from widefed.studies.audit.membership.study import SplitData, default_references, infer_membership
from widefed.studies.audit.record import AuditRecord, Findings, Guarantee, InversionScores
from widefed.studies.progress import StudyProgress
from widefed.text import count
from widefed.trainer import describe

MAX_REFERENCES, MAX_EXAMPLES, MAX_RESTARTS = 256, 256, 64


class Options(BaseModel):
    references: Annotated[Whole, Field(le=MAX_REFERENCES)] | None = None
    examples: Annotated[Count, Field(le=MAX_EXAMPLES)] = InversionOptions().examples
    iterations: Count | None = None
    restarts: Annotated[Count, Field(le=MAX_RESTARTS)] = InversionOptions().restarts


class Auditor:
    """The constructor checks the settings, the data and the model. Use it inside `repeatable`."""

    def __init__(
        self, settings: Settings, options: Options, objects: Mapping[str, Any], reporter: Reporter
    ) -> None:
        if is_problem_name(settings.data):
            raise InputError("A generated problem holds nobody's data, so there is nothing to audit.")
        self._reporter, self._progress = reporter, StudyProgress(reporter)
        self._data = SplitData(objects, reporter)
        # An audit tells no tracker of its runs.
        self._run = run = self._data.prepare(settings.changed(log=None, watch=False))
        self._twin = self._data.prepare(run.settings.changed(privacy=NONE)) if run.config.privacy else None
        self._references = default_references(run) if options.references is None else options.references
        self._options = options

    def audit(self) -> tuple[AuditRecord, Inversion]:
        run, twin, references = self._run, self._twin, self._references
        plan = f"Training the run and {count(references, 'reference model')}"
        plan += ", with and without privacy" if twin else ""
        rounds = (2 if twin else 1) * (1 + references) * run.settings.rounds
        self._progress.start(f"{plan}. {describe(run)}", 0, rounds)
        result, membership = infer_membership(run, self._data, references, self._progress)
        cautions = list(self._cautions(result, membership))
        unprotected = None
        if twin:
            try:
                unprotected = infer_membership(twin, self._data, references, self._progress)[1]
            except Diverged:
                cautions.append(
                    "Without privacy, these settings diverge, so there is nothing to compare with."
                )

        options = InversionOptions(**self._options.model_dump(exclude={"references"}))
        inversion = invert(run, options, self._reporter)
        scores = inversion.as_json()
        unprotected_scores = scores.pop("without_privacy") or {}
        without_privacy = None
        if unprotected:
            without_privacy = Findings(
                inversion=InversionScores(**unprotected_scores), membership=unprotected
            )
        bound = self._bound(result)
        record = AuditRecord(
            inversion=InversionScores(**scores),
            membership=membership,
            epsilon=result.summary.get("epsilon"),
            delta=result.summary.get("delta"),
            bound=bound,
            without_privacy=without_privacy,
            verdict=conclusions.verdict(
                inversion, membership, unprotected, result.summary, bound, run.settings.group
            ),
            cautions=cautions,
            options=self._options.model_dump() | {"references": references},
            settings=as_table(run.settings),
        )
        return record, inversion

    def _bound(self, result: RunRecord) -> Guarantee | None:
        """None if the attack asks about more rows at once than the run's ε covers."""
        epsilon, delta = result.summary.get("epsilon"), result.summary.get("delta")
        split = self._data.split
        if epsilon is None or delta is None or split.unit == "passage" or split.spans_clients:
            return None
        if not isinstance(self._run.config.privacy, Gaussian):
            return Guarantee(epsilon=epsilon, delta=delta)
        # Its ε is for adding or removing a client. A row more or less removes one client and adds another.
        return Guarantee(epsilon=2 * epsilon, delta=min(1, delta * (1 + math.exp(min(epsilon, 700)))))

    def _cautions(self, result: RunRecord, membership: Membership) -> Iterator[str]:
        split = self._data.split
        if not split.is_the_runs:
            effect = " Its ε is that of these rows." if self._twin else ""
            yield (
                f"The audited run trains on {len(split.rows_of(split.is_member)):,} of the clients' "
                f"{len(split.pool):,} rows, because the attack needs others that it never saw.{effect}"
            )
        if result.summary.get("stopped_by") == "budget":
            yield (
                f"The privacy budget stopped the run after {count(result.summary['rounds'], 'round')}, "
                f"whereas the run without privacy may take all {self._run.settings.rounds:,}."
            )
        if not membership.resolves_fpr:
            yield conclusions.too_few(membership)
        if lost := self._references - membership.references:
            yield f"{count(lost, 'reference model')} diverged, which weakens the membership attack."
        if self._run.config.personalises:
            yield "Only the global model was attacked. A client's personal model reveals more of its rows."
