"""Columns that name or number rows, told by their names and by their values. They are never inputs."""

import re
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from widefed.data.federation import Indices
from widefed.data.records import Targets
from widefed.errors import InputError

# Fewer rows than this can all differ by chance.
FEWEST_TO_IDENTIFY = 20
# Measurements that should share this many values by chance do so, but for odds of e^−12.
FEWEST_EXPECTED_TIES = 12

_INDIVIDUAL = (
    "patient|subject|subj|participant|person|individual|respondent|user|customer|student|speaker|donor"
    "|volunteer|animal|mouse|paciente|paziente|pacjent|proband|sujet|sujeto|患者|病人|환자|пациент"
)
_OWNER = (
    f"{_INDIVIDUAL}|pat|pt|sub|usubj|cust|member|account|employee|pupil|writer|author|player|doctor|physician"
    "|case|record|medical record|kunde|cliente|patienten|kunden"
)
_KIN = "child|mother|family|household|hh"
_THING = "client|serial|sample|specimen|device|machine|engine|unit|session|encounter|invoice|policy|lesion"
_ID = "id|ids|uuid|guid|identifier"
_NUMBER = "no|nr|nbr|num|number|nummer|numero|code|key|ref|name|hash|idx|index|#|编号|番号"


class Naming(IntEnum):
    """What a column's name says of its values, from the least to the most."""

    NOTHING = 0
    ROW = 1  # rownames, index
    THING = 2  # store_id, serial number
    INDIVIDUAL = 3  # patient, subject number
    INDIVIDUAL_ID = 4  # patient_id, mrn, id


# The first that matches counts. They are matched against a name's words, in lower case.
PATTERNS = {
    Naming.ROW: r"unnamed.*|(column|level) \d+|index( level \d+)?|#|idx|key|(s|sl|sr)? ?no"
    r"|row ?(names?|labels?|id|no|nr|num|number|index)?",
    Naming.INDIVIDUAL_ID: rf"(.* )?({_OWNER}|{_KIN}) ?({_ID})( .*)?|id ?(de |du |del )?({_OWNER}|{_KIN})"
    r"|id ?(no|nr|num|number|code)?|[ehpu]id|nr|seqn|(.* )?mrn",
    Naming.INDIVIDUAL: rf"{_INDIVIDUAL}|name|({_OWNER}) ?({_NUMBER})|({_NUMBER}) ({_INDIVIDUAL})",
    Naming.THING: rf"(.* )?({_ID})( \d+)?|id .*|({_THING}) ?({_ID}|{_NUMBER})|({_KIN}) (code|key)"
    r"|(visit|order|product|item|movie|store|study|image|video)id",
}
# What R's readers call a first column without a name.
R_FIRST_COLUMN = re.compile(r"X(\.\d+)?|V1|\.\.\.\d+")


def naming_of(name: str) -> Naming:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?=#)", " ", name)
    words = " ".join(re.findall(r"[^\W_]+|#", spaced)).casefold()
    return next(
        (naming for naming, pattern in PATTERNS.items() if re.fullmatch(pattern, words)), Naming.NOTHING
    )


def holds_row_names(name: str) -> bool:
    """R's row names are no input, whatever they look like."""
    return re.fullmatch(r"row[ ._]?names?", name, re.IGNORECASE) is not None


def numbers_its_rows(
    name: str, values: NDArray[np.float64], sections: Indices, targets: Targets, is_first: bool
) -> bool:
    """Whether a column of numbers is a row number, perhaps with gaps and in any order.

    The count may start again in each of the `sections`, which are the files and clients.
    """
    naming = naming_of(name)
    # R names the copies of a row 12.1, 12.2 and so on.
    if "year" in name.lower() or (naming is not Naming.ROW and (values[:1000] % 1 > 0).any()):
        return False
    fewest = FEWEST_TO_IDENTIFY // 2 if naming else FEWEST_TO_IDENTIFY
    if naming is Naming.ROW and len(values) >= fewest and (np.diff(values) == 1).mean() >= 0.8:
        return True  # Tables that were joined end to end, each with its own count.
    for within in (np.zeros_like(sections), sections):
        order = np.lexsort((values, within))
        gaps = np.diff(values[order])[np.diff(within[order]) == 0]
        if len(values) < fewest * (len(values) - len(gaps)) or (values[:1000] % 1 > 0).mean() > 0.5:
            continue
        if (gaps > 0).mean() >= 0.9 if naming else _is_a_count(gaps):
            return True
        # In a time series, a quantity may well rise with the one that is to be predicted.
        if not naming and (is_first or targets.classes) and _follows_the_target(values, within, targets):
            if R_FIRST_COLUMN.fullmatch(name):
                return True
            raise InputError(
                f"The table is sorted by {targets.name!r}, and {name!r} rises or falls from each row to the "
                "next, as a row number does. Name it in drop if it is one, or else in numeric."
            )
    return False


def _is_a_count(gaps: NDArray[np.float64]) -> bool:
    """From the gaps between sorted values. n measurements spread over a range R have about n²/2R ties."""
    if gaps.all() and (gaps == 1).mean() >= 0.9:
        return True
    gaps = gaps[~np.isnan(gaps)]
    if not gaps.any() or gaps.min() == gaps.max():  # An even grid was chosen, not counted.
        return False
    expected = len(gaps) * min(1.0, len(gaps) / (2 * gaps.sum()))
    return bool(expected >= FEWEST_EXPECTED_TIES and (gaps == 0).sum() <= 0.02 * expected)


def _follows_the_target(values: NDArray[np.float64], within: Indices, targets: Targets) -> bool:
    """Whether the values go one way by uneven steps, through rows that are sorted by their target."""
    order = np.argsort(within, kind="stable")
    neighbours = np.diff(within[order]) == 0
    steps, changes = (np.diff(each[order])[neighbours] for each in (values, targets.values))
    if not ((steps > 0).all() or (steps < 0).all()) or steps.min() == steps.max() or not changes.any():
        return False
    if targets.classes is None:
        return bool((changes >= 0).all() or (changes <= 0).all())
    runs = len(values) - int((changes == 0).sum())
    return runs == len(np.unique(within * len(targets.classes) + targets.values)) <= len(values) / 5
