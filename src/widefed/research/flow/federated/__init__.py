"""Four questions about federating wide networks. The finite networks are trained by the ordinary engine."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from widefed.report.page import Section
from widefed.research.flow.experiment import Findings, FlowContext, Outcome
from widefed.research.flow.federated import aggregation, limits, local_models, width
from widefed.research.flow.federated.training import FederatedSetup
from widefed.research.flow.settings import Federated

QUESTIONS = {"limits": limits, "width": width, "aggregation": aggregation, "particles": local_models}
LABELS = ["question", "problem", "scaling", "aggregate", "start", "width"]


def run(settings: Federated, context: FlowContext) -> Findings:
    setup = FederatedSetup(settings, context)
    answers = {question: QUESTIONS[question].answer(setup) for question in settings.questions}
    tables = [answer.results.assign(question=question) for question, answer in answers.items()]
    return Findings(
        pd.concat(tables, ignore_index=True)[[*LABELS, "repeat", "round", "measure", "value"]],
        [sentence for answer in answers.values() for sentence in answer.sentences],
        {question: answer.summary for question, answer in answers.items()},
        drawings={name: draw for answer in answers.values() for name, draw in answer.drawings.items()},
    )


def sections(outcome: Outcome, settings: Federated) -> Iterator[Section]:
    for question in settings.questions:
        results = outcome.results[outcome.results["question"] == question]
        own = replace(outcome, results=results, summary=outcome.summary[question])
        yield from QUESTIONS[question].sections(own, settings)
