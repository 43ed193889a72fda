"""Recognising the columns that name or number rows, from their names and values. They are never inputs."""

import re
from enum import IntEnum
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from widefed.data.federation import Indices
from widefed.data.partitions import stable_order
from widefed.data.records import Targets
from widefed.data.tables.questions import OpenQuestions, Question

Reals = NDArray[np.float64]

# Fewer rows than this can all differ by chance.
MIN_IDENTIFIER_ROWS = 20
# If measurements should have this many ties by chance, the probability that they have none is e^−12.
MIN_EXPECTED_TIES = 12

_INDIVIDUAL = (
    "patient|subject|subj|participant|person|individual|respondent|user|customer|student|speaker|donor"
    "|volunteer|animal|mouse|paciente|paziente|pacjent|proband|sujet|sujeto|患者|病人|환자|пациент"
)
_OWNER = (
    f"{_INDIVIDUAL}|pat|pt|sub|usubj|cust|member|account|employee|pupil|writer|author|player|doctor|physician"
    "|case|record|medical record|kunde|cliente|patienten|kunden"
)
_KIN = "child|mother|family|household|hh"
_THING = (
    "client|serial|sample|specimen|hospital|device|machine|engine|unit|session|encounter|invoice|policy"
    "|lesion"
)
_ID = "id|ids|uid|uuid|guid|identifier|barcode|pseudonym"
_KIND = "type|kind|category|class|status|source|level|education|gender|race|region|country|state|disposition"
_NUMBER = "no|nr|nbr|num|number|nummer|numero|code|key|ref|name|hash|label|idx|index|#|编号|番号"


class NameHint(IntEnum):
    """What a column's name says of its values, from the weakest hint to the strongest."""

    NOTHING = 0
    ROW = 1  # rownames, index
    THING = 2  # store_id, serial number
    INDIVIDUAL = 3  # patient, subject number
    INDIVIDUAL_ID = 4  # patient_id, mrn, id


# The first that matches counts. They are matched against a name's words, in lower case.
PATTERNS = {
    NameHint.NOTHING: rf"(.* )?({_KIND}) ({_ID})|id ({_KIND})",
    NameHint.ROW: r"unnamed.*|(column|level) \d+|index( level \d+)?|#|idx|key|(s|sl|sr)? ?no"
    r"|row ?(names?|labels?|id|no|nr|num|number|index)?",
    NameHint.INDIVIDUAL_ID: rf"(.* )?({_OWNER}|{_KIN}) ?({_ID})( .*)?|id ?(de |du |del )?({_OWNER}|{_KIN})"
    r"|id ?(no|nr|num|number|code)?|[ehprsu]id|nr|seqn|(.* )?(mrn|ssn)|(patient|subject)\w+id"
    r"|unique ?p?id|(nhs|chart|social security) ?(no|nr|num|number)",
    NameHint.INDIVIDUAL: rf"((anon|unique|study|source) )?({_INDIVIDUAL})|(full )?name|e ?mail( address)?"
    rf"|({_OWNER}) ?({_NUMBER})|({_NUMBER}) ({_INDIVIDUAL})",
    NameHint.THING: rf"(.* )?({_ID})( \d+)?|id .*|({_THING}) ?({_ID}|{_NUMBER})|({_KIN}) (code|key)"
    r"|(visit|order|product|item|movie|store|study|image|video)id",
}
TIME = re.compile(r"\b(time|hour|day|week|month|quarter|year|period|wave)s?\b")
# What R's readers call a first column without a name.
R_FIRST_COLUMN = re.compile(r"X(\.\d+)?|V1|\.\.\.\d+")


def _words(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?=#)", " ", name)
    return " ".join(re.findall(r"[^\W_]+|#", spaced)).casefold()


def name_hint(name: str) -> NameHint:
    words = _words(name)
    return next(
        (hint for hint, pattern in PATTERNS.items() if re.fullmatch(pattern, words)), NameHint.NOTHING
    )


def names_time(name: str) -> bool:
    return not name_hint(name) and TIME.search(_words(name)) is not None


def holds_row_names(name: str) -> bool:
    """R's row names are never an input, whatever they look like."""
    return re.fullmatch(r"row[ ._]?names?", name, re.IGNORECASE) is not None


def is_row_number(name: str, values: Reals, sections: Indices, targets: Targets, is_first: bool) -> bool:
    """Whether a column of numbers is a row number, perhaps with gaps and in any order.

    The count may start again in each of the `sections`, which number the files and clients from 0.
    """
    hint = name_hint(name)
    # R names the copies of a row 12.1, 12.2 and so on.
    if "year" in name.lower() or (hint is not NameHint.ROW and (values[:1000] % 1 > 0).any()):
        return False
    min_rows = MIN_IDENTIFIER_ROWS // 2 if hint else MIN_IDENTIFIER_ROWS
    if hint is NameHint.ROW and len(values) >= min_rows and (np.diff(values) == 1).mean() >= 0.8:
        return True  # Tables that were joined end to end, each with its own count.
    may_restart = sections.any() and not names_time(name)  # In a panel, every client has the same periods.
    for within in (np.zeros_like(sections), sections)[: 2 if may_restart else 1]:
        if len(values) < min_rows * (within.max() + 1) or (values[:1000] % 1 > 0).mean() > 0.5:
            continue
        gaps = _gaps(values, within)
        is_count = gaps.all() and (gaps == 1).mean() >= 0.9
        if (gaps > 0).mean() >= 0.9 if hint else is_count:
            return True
        if not hint and _is_a_count_with_gaps(name, values, gaps, within, targets, is_first):
            return True
    return False


def _gaps(values: Reals, sections: Indices) -> Reals:
    """The differences between each section's sorted values. Sorting is far faster than `np.lexsort`."""
    grouped = values[stable_order(sections)] if sections.any() else values.copy()
    ends = np.cumsum(np.bincount(sections))[:-1]
    for section in np.split(grouped, ends):
        section.sort()
    return np.delete(np.diff(grouped), ends - 1)


def _is_a_count_with_gaps(
    name: str, values: Reals, gaps: Reals, within: Indices, targets: Targets, is_first: bool
) -> bool:
    """`gaps` lie between the sorted values. If a measurement could look the same, the user is asked."""
    gaps = gaps[~np.isnan(gaps)]
    if not gaps.any() or gaps.min() == gaps.max():  # An even grid was chosen, not counted.
        return False
    # n measurements that are spread over a range R have about n²/2R ties.
    expected = len(gaps) * min(1.0, len(gaps) / (2 * gaps.sum()))
    lacks_ties = expected >= MIN_EXPECTED_TIES and (gaps == 0).sum() <= 0.02 * expected
    if not lacks_ties and not gaps.all():
        return False
    is_r_name = is_first and gaps.all() and R_FIRST_COLUMN.fullmatch(name)
    order = stable_order(within)
    neighbours = np.diff(within[order]) == 0
    steps, changes = (np.diff(each[order])[neighbours] for each in (values, targets.values))
    is_monotonic = (steps > 0).all() or (steps < 0).all()
    if lacks_ties or is_r_name:
        if is_monotonic and (lacks_ties or _is_sorted(changes, within, targets)):
            return True
        if not _predicts(values, targets):
            return bool(lacks_ties)
    # In a time series, a quantity may well rise with the one that is to be predicted.
    elif not (is_monotonic and (is_first or targets.classes) and _is_sorted(changes, within, targets)):
        return False
    message = (
        f"{name!r} holds whole numbers that never repeat, as row numbers do, and they predict "
        f"{targets.name!r}. Name it in drop if it numbers the rows, or in numeric if it is a measurement."
    )
    raise OpenQuestions(Question(message, name, "drop", (name,)))


def _predicts(values: Reals, targets: Targets) -> bool:
    """Whether the target explains more of the variance of the values' ranks than chance would."""
    ranks, target = pd.Series(values).rank(), pd.Series(targets.values)
    if targets.classes is None:
        return bool(ranks.corr(target.rank()) ** 2 > max(0.1, 12 / len(ranks)))
    explained = ranks.groupby(target).transform("mean").var() / ranks.var()
    return bool(explained > max(0.1, (10 + 2 * len(targets.classes)) / len(ranks)))


def _is_sorted(changes: NDArray[Any], within: Indices, targets: Targets) -> bool:
    """Whether the rows are sorted by their target. `changes` are its differences from row to row."""
    if not changes.any():
        return False
    if targets.classes is None:
        return bool((changes >= 0).all() or (changes <= 0).all())
    runs = len(within) - int((changes == 0).sum())
    return runs == len(np.unique(within * len(targets.classes) + targets.values)) <= len(within) / 5
