"""Four questions about federating wide networks. The finite networks are trained by the ordinary engine."""

import itertools

import pandas as pd

from widefed.research.flow.common import Findings, Lab
from widefed.research.flow.federated import aggregation, limits, local_models, width
from widefed.research.flow.federated.bench import Bench
from widefed.research.flow.settings import Federated

ANSWERS = {
    "limits": limits.answer,
    "width": width.answer,
    "aggregation": aggregation.answer,
    "particles": local_models.answer,
}
COLUMNS = [
    "question",
    "problem",
    "scaling",
    "aggregate",
    "start",
    "width",
    "repeat",
    "round",
    "measure",
    "value",
]


def run(settings: Federated, lab: Lab) -> Findings:
    bench = Bench(settings, lab)
    found = {question: ANSWERS[question](bench) for question in settings.questions}
    results = pd.concat(
        [each.results.assign(question=question) for question, each in found.items()], ignore_index=True
    )
    return Findings(
        results[COLUMNS],
        [sentence for each in found.values() for sentence in each.sentences],
        lambda: itertools.chain.from_iterable(each.sections() for each in found.values()),
        {question: each.figures for question, each in found.items()},
    )
