"""What only the user can say about a table. All of its questions are asked in one message."""

import csv
import io
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, TypeVar

from widefed.data.reading import ReadOptions, names_in
from widefed.data.threads import map_in_threads
from widefed.errors import InputError
from widefed.text import listed

LIST_SETTINGS = ("missing", "drop")
MAX_SHOWN = 5  # Of the questions that one setting answers. The others' columns are only named.

Item = TypeVar("Item")
Output = TypeVar("Output")
Answers = dict[str, Any]  # Values by setting.


@dataclass(frozen=True)
class Question:
    """`guesses` are names to add to a `setting` that is a list, or else its values, the likeliest first."""

    text: str
    column: str
    setting: str | None = None
    guesses: tuple[str, ...] = ()
    is_suggested: bool = True  # A guess that would allow a leak serves only to find further questions.


class OpenQuestions(InputError):
    def __init__(self, *questions: Question) -> None:
        super().__init__(*questions)
        self.questions = questions

    def __str__(self) -> str:
        return _message(self.questions, {})


def map_asking_all(function: Callable[[Item], Output], items: Iterable[Item], values: int) -> list[Output]:
    """As `map_in_threads`, but one item's questions do not hide another's."""

    def attempt(item: Item) -> tuple[Any, Sequence[Question]]:
        try:
            return function(item), ()
        except OpenQuestions as error:
            return None, error.questions

    results = map_in_threads(attempt, items, values)
    if questions := [question for _, own in results for question in own]:
        raise OpenQuestions(*questions)
    return [output for output, _ in results]


def read_asking_all(read: Callable[[ReadOptions], Output], reading: ReadOptions) -> Output:
    """After a question, the table is read again with a guessed answer, only to find further questions."""
    try:
        return read(reading)
    except OpenQuestions as error:
        first = error.questions
    raise InputError(_message(*_with_later_questions(read, reading, first, first)))


def _with_later_questions(
    read: Callable[[ReadOptions], object],
    reading: ReadOptions,
    latest: Sequence[Question],
    asked: Sequence[Question],
) -> tuple[Sequence[Question], Answers]:
    """All questions, and the answers to suggest. Of several guesses, the one that raises fewest is taken."""
    outcomes, seen = [], set(asked)
    for answers in _guessed_answers(latest, reading):
        answered, later = replace(reading, **answers), []
        if answered != reading:
            with suppress(InputError):  # Any other error may come from a wrong guess.
                try:
                    read(answered)
                except OpenQuestions as error:
                    later = [question for question in error.questions if question not in seen]
        suggested = {
            each.setting: answers[each.setting] for each in latest if each.setting and each.is_suggested
        }
        if not later:
            return asked, suggested
        questions, more = _with_later_questions(read, answered, later, [*asked, *later])
        outcomes.append((questions, suggested | more))
    return min(outcomes, key=lambda outcome: len(outcome[0]))


def _guessed_answers(questions: Sequence[Question], reading: ReadOptions) -> Iterator[Answers]:
    choices = {}
    for setting in dict.fromkeys(each.setting for each in questions if each.setting):
        guesses = [guess for each in questions if each.setting == setting for guess in each.guesses]
        if setting in LIST_SETTINGS:
            line = io.StringIO()
            names = dict.fromkeys([*names_in(getattr(reading, setting)), *guesses])
            csv.writer(line, lineterminator="").writerow(names)
            guesses = [line.getvalue()]
        choices[setting] = dict.fromkeys(guesses)
    return (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))


def _message(questions: Sequence[Question], answers: Answers) -> str:
    if len(questions) == 1:
        return questions[0].text
    lines = [f"The table raises {len(questions):,} questions."]
    for setting in dict.fromkeys(each.setting for each in questions):
        alike = [each for each in questions if each.setting == setting]
        lines += [f"- {each.text}" for each in alike[:MAX_SHOWN]]
        if others := alike[MAX_SHOWN:]:
            lines.append(f"- The same question arises for {listed((each.column for each in others), 20)}.")
    if answers:
        # After a space, a value such as -x would be taken for a flag.
        flags = (
            f"--{setting.replace('_', '-')}{'=' if value.startswith('-') else ' '}{shlex.quote(value)}"
            for setting, value in answers.items()
        )
        lines.append(f"These answers are guesses, so check each before you use it: {' '.join(flags)}")
    return "\n".join(lines)
