"""Four questions about federating wide networks. The finite networks are trained by the ordinary engine."""

import itertools

import pandas as pd

from widefed.research.flow.experiment import Findings, FlowContext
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
        lambda: itertools.chain.from_iterable(answer.sections() for answer in answers.values()),
        {question: answer.summary for question, answer in answers.items()},
    )
