"""All of a table's questions come in one message."""

import shlex

import numpy as np
import pandas as pd
import pytest
from helpers import run
from tables import BY_SITE, COLUMNS, federation_of, inputs_of

import widefed
from widefed import InputError

ROWS = np.arange(120)
FAULTS = {
    "letter_case": {"site": ["north", *BY_SITE["site"][1:]]},
    "missing": {"age": ["n.d.", "-x, y", *map(str, BY_SITE["age"][2:])]},
    "decimal": {"pay": [f"{row % 9 + 1},250" for row in ROWS]},
    "dates": {"born": [f"0{row % 9 + 1}/02/1980" for row in ROWS]},
    "group": {"store_id": ROWS % 12},
    "drop": {"weight": [f"{row} kg" if row < 9 else f"{row // 2}" for row in ROWS]},
}


def message_of(frame, **chosen):
    with pytest.raises(InputError) as caught:
        federation_of(frame, **COLUMNS, **chosen)
    return str(caught.value)


def answers_in(message):
    words = shlex.split(message.splitlines()[-1].partition(": ")[2])
    return {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}


@pytest.mark.parametrize("seed", range(4))
def test_one_message_asks_each_question_as_it_would_alone_and_its_flags_answer_them(seed):
    chosen = np.random.default_rng(seed).permutation(list(FAULTS))[: 6 - seed]
    frame = BY_SITE.assign(**{name: cells for each in chosen for name, cells in FAULTS[each].items()})
    message = message_of(frame)
    assert message.startswith(f"The table raises {len(chosen)} questions.")
    assert set(message.splitlines()[1:-1]) == {
        f"- {message_of(BY_SITE.assign(**FAULTS[each]))}" for each in chosen
    }
    assert set(answers_in(message)) == set(chosen)
    assert "age" in inputs_of(federation_of(frame, **COLUMNS, **answers_in(message)))


def test_the_guessed_order_of_dates_suits_the_other_columns_and_given_answers_are_kept():
    days = pd.date_range("2020-01-01", periods=120).strftime("%m/%d/%Y")
    message = message_of(BY_SITE.assign(seen=days, **FAULTS["dates"], **FAULTS["missing"]), missing="gone")
    assert answers_in(message) == {"dates": "month-first", "missing": 'gone,n.d.,"-x, y"'}


def test_many_like_questions_are_summed_up():
    message = message_of(BY_SITE.assign(**{f"lab{n}": FAULTS["missing"]["age"] for n in range(8)}))
    assert message.splitlines()[6:-1] == ["- The same question arises for 'lab5', 'lab6', 'lab7'."]


def test_no_flag_is_suggested_that_would_allow_a_leak():
    frame = BY_SITE.assign(patient_id=ROWS // 4, **FAULTS["dates"])
    message = message_of(frame[::2], test=frame[1::2])
    assert "in both the training and the test set" in message
    assert answers_in(message) == {"dates": "day-first"}


@pytest.mark.usefixtures("without_reports")
def test_predict_asks_all_at_once_too():
    with pytest.raises(InputError, match=r"(?s)2 questions.*'age'.*'dose'.*--missing"):
        widefed.predict(run(data=BY_SITE, **COLUMNS), BY_SITE.assign(age="old", dose="high"))
