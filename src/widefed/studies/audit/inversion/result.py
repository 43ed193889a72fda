"""What gradient inversion found."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from widefed.algorithms.distributions import Reals
from widefed.config.settings import NONE
from widefed.data.federation import Indices
from widefed.data.preprocessing import Target
from widefed.studies.audit.inversion.arrays import ArrayForm
from widefed.studies.audit.inversion.tables import TableForm
from widefed.text import count

Form = ArrayForm | TableForm
DEFAULT_EXAMPLES = 4
MAX_PSNR = 100.0
EXACT_PSNR = 60.0  # An error of a thousandth of the range, which is a quarter of a pixel's level.
# An update leaks if the mean PSNR beats the blind guess's by this much, which is half the squared error, or
# if one row's beats the blind guess's best by the second.
LEAK_DB, SINGLE_LEAK_DB = 3.0, 15.0


@dataclass(frozen=True)
class InversionOptions:
    examples: int = DEFAULT_EXAMPLES  # The fewest rows in a case. It has as many clients as that takes.
    iterations: int | None = None  # Of the optimisation. By default they follow from the model's size.
    restarts: int = 1
    compare: bool = True  # Whether to study other batch sizes, local steps and privacy than the run's.


@dataclass(frozen=True, eq=False)
class Case:
    """Clients that each take `local_steps` steps on one batch. Each array has an entry for each row.

    Images and arrays are on a scale from 0 to 1, and a table's rows are as `TableForm` describes.
    """

    batch_size: int
    local_steps: int
    privacy: str
    method: Literal["exact", "optimisation"]
    iterations: int  # The most that were allowed.
    match: float  # The cosine of the reconstruction's gradient with the update, as a mean over layers.
    originals: Reals = field(repr=False)
    reconstructions: Reals = field(repr=False)
    guesses: Reals = field(repr=False)  # They use no update.
    psnrs: Reals = field(repr=False)
    blind_psnrs: Reals = field(repr=False)
    recovered: float | None = None  # The share of a table's cells.
    blind_recovered: float | None = None
    labels: Indices | None = field(default=None, repr=False)  # If the loss is plain cross-entropy.
    inferred_labels: Indices | None = field(default=None, repr=False)
    # For a table: the highest mean PSNR, and the highest of one row, in many sets of blind guesses.
    lucky_psnr: float = -np.inf
    lucky_best_psnr: float = -np.inf

    @property
    def psnr(self) -> float:
        return float(self.psnrs.mean())

    @property
    def blind_psnr(self) -> float:
        return float(self.blind_psnrs.mean())

    @property
    def best_psnr(self) -> float:
        return float(self.psnrs.max())

    @property
    def labels_recovered(self) -> float | None:
        return None if self.labels is None else float(np.mean(self.labels == self.inferred_labels))

    @property
    def is_exact(self) -> bool:
        return bool(self.psnrs.min() >= EXACT_PSNR)

    @property
    def is_closer(self) -> bool:
        """Whether the rows as a whole beat blind guessing."""
        return self.psnr >= self.blind_psnr + LEAK_DB and self.psnr > self.lucky_psnr

    @property
    def leaks(self) -> bool:
        best_guess = max(float(self.blind_psnrs.max()), self.lucky_best_psnr)
        is_solved = self.method == "exact" and self.is_exact
        return is_solved or self.is_closer or self.best_psnr >= best_guess + SINGLE_LEAK_DB

    @property
    def label(self) -> str:
        return case_label(self.batch_size, self.local_steps, self.privacy)

    def as_json(self) -> dict[str, Any]:
        """The settings and scores, without any row."""
        settings = ("batch_size", "local_steps", "privacy", "method", "iterations", "match")
        scores = ("psnr", "blind_psnr", "best_psnr", "recovered", "blind_recovered", "labels_recovered")
        return {name: getattr(self, name) for name in (*settings, *scores, "leaks")} | {
            "examples": len(self.psnrs)
        }


@dataclass(frozen=True, eq=False)
class Inversion:
    cases: list[Case] = field(default_factory=list)  # The first has the run's batch size and privacy.
    reason: str = ""  # Why there are no cases.
    notes: list[str] = field(default_factory=list)
    form: Form | None = field(default=None, repr=False)
    target: Target | None = field(default=None, repr=False)
    run_steps: int = 1  # The most local steps in one of the run's own updates.

    @property
    def kind(self) -> str | None:
        return self.form.kind if self.form else None

    @property
    def headline(self) -> Case | None:
        return self.cases[0] if self.cases else None

    @property
    def without_privacy(self) -> Case | None:
        """The headline's counterpart, if the run has privacy."""
        return self.cases[1] if self.cases and self.cases[0].privacy != NONE else None

    def verdict(self) -> str:
        if not (case := self.headline):
            return f"Gradient inversion was not tried. {self.reason}"
        thing = {"image": "image", "table": "row"}.get(self.kind or "", "example")

        def update(each: Case) -> str:
            steps = f" of {each.local_steps} steps" if each.local_steps > 1 else ""
            return f"one update{steps} on {count(each.batch_size, thing)}"

        if case.leaks:
            which = f"a client's {thing}s"
            which = which if case.is_closer or case.is_exact else f"some of {which}"
            how = "exactly" if case.is_exact else "approximately"
            verdict = f"The server can reconstruct {which} {how} from {update(case)}: {_scores(case)}."
            if self.run_steps == 1:
                return verdict
            return (
                f"{verdict} That update was a single step. The run's own take up to {self.run_steps:,} "
                "steps, and may be harder to attack."
            )
        verdict = (
            f"From {update(case)}, the reconstruction was not clearly better than guessing: {_scores(case)}."
        )
        if (plain := self.without_privacy) and plain.leaks:
            return f"{verdict} Without privacy it was better: {_scores(plain)}."
        if not (leaking := [each for each in self.cases if each.leaks]):
            return verdict
        other = max(
            leaking, key=lambda each: (each.privacy == case.privacy, -each.local_steps, each.batch_size)
        )
        privacy = "without privacy" if other.privacy == NONE else f"with {other.privacy}"
        privacy = "" if other.privacy == case.privacy else f" {privacy}"
        verdict += f" From {update(other)}{privacy}, it was better: {_scores(other)}."
        alike = (each for each in self.cases if update(each) == update(other))
        if private := next((each for each in alike if each.privacy == case.privacy and not each.leaks), None):
            return f"{verdict} With the run's privacy, that batch did not leak: {_scores(private)}."
        return verdict

    def as_json(self) -> dict[str, Any]:
        headline = self.headline.as_json() if self.headline else {}
        keys = ("psnr", "blind_psnr", "recovered", "blind_recovered", "leaks")
        return {key: headline.get(key) for key in keys} | {
            "verdict": self.verdict(),
            "kind": self.kind,
            "reason": self.reason,
            "notes": self.notes,
            "without_privacy": self.without_privacy and self.without_privacy.as_json(),
            "cases": [case.as_json() for case in self.cases],
        }


def case_label(batch_size: int, local_steps: int, privacy: str) -> str:
    return f"batch {batch_size}, {count(local_steps, 'step')}, {'no privacy' if privacy == NONE else privacy}"


def _scores(case: Case) -> str:
    """For a leak they include its ground, since close numbers need not count as right cells."""
    text = f"the likeness (PSNR) was {case.psnr:.1f} dB, against {case.blind_psnr:.1f} dB for a blind guess"
    if case.recovered is not None:
        right, guessed = case.recovered, case.blind_recovered
        text = f"{right:.0%} of the cells were right, against {guessed:.0%} for a blind guess"
    if case.is_exact or not case.leaks:
        return text
    if not case.is_closer:
        return f"{text}, but the best reconstruction was far closer than any guess"
    return (
        f"{text}, and the typical error was {10 ** ((case.blind_psnr - case.psnr) / 20):.0%} of the guess's"
    )
