"""Reference models: the constant prediction, and two of scikit-learn's on the pooled rows."""

import warnings
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from threadpoolctl import ThreadpoolController
from torch import Tensor

from widefed.data.constant import constant_outputs
from widefed.data.federation import Examples
from widefed.studies.compare.candidates import Candidates
from widefed.studies.compare.models import Formula, Way, linear, row_losses, targets_of

PENALTIES = (10_000, 1000, 100, 10, 1, 0.1, 0.01)
# A larger table is sampled for these models, which hold it as one dense matrix.
MAX_CELLS = 1 << 25
LEAST_PROBABILITY = 1e-6
MAX_DENSE_CLIENTS = 100
BYTES_TO_REPAY_THREADS = 8 << 20


def train_references(seed: Candidates) -> dict[str, Way]:
    federation = seed.default.federation
    constant = constant_outputs(targets_of(federation.train), federation.source.outputs)
    always = Formula(lambda inputs: constant.expand(len(inputs), -1))
    ways, rows = {"constant": Way(always, always)}, _sampled(federation.train)
    if rows.has_labels and len(np.unique(rows.labels())) < 2:
        return ways
    threads = 1 if rows.inputs.nbytes < BYTES_TO_REPAY_THREADS else None
    # The weakest penalties need not converge.
    with warnings.catch_warnings(action="ignore"), _thread_pools().limit(limits=threads):
        shared = _linear(seed, rows, constant, with_offsets=False)[0]
        ways["linear"] = Way(shared, _linear(seed, rows, constant, with_offsets=True))
        if rows.targets[0].numel() == 1:
            boosted = _boosting(rows, len(constant), seed.default.settings.seed)
            ways["boosting"] = Way(boosted, boosted)
    return ways


@cache
def _thread_pools() -> ThreadpoolController:
    """It knows only the libraries that are loaded."""
    import sklearn.ensemble  # noqa: F401 (it is slow to import)

    return ThreadpoolController()


def _sampled(data: Examples) -> Examples:
    share = MAX_CELLS / (len(data) * data.first_rows(1)[0].numel())
    return data if share >= 1 else data.only(np.random.default_rng(0).random(len(data.inputs)) < share)


def _arrays(data: Examples) -> tuple[NDArray[Any], NDArray[Any]]:
    return data.take(data.rows)[0].cpu().double().numpy(), targets_of(data).numpy()


def _linear(seed: Candidates, rows: Examples, constant: Tensor, with_offsets: bool) -> dict[int, Formula]:
    """Ridge or logistic regression, for each client. Its penalty is the best on the validation rows."""
    from sklearn.linear_model import LogisticRegression, Ridge

    clients = len(rows.sizes) if with_offsets else 0

    def design(data: Examples) -> tuple[Any, NDArray[Any]]:
        inputs, targets = _arrays(data)
        if not with_offsets:
            return inputs, targets
        joined = sparse.hstack(
            [sparse.csr_array(inputs), sparse.eye_array(clients).tocsr()[data.holders]], "csr"
        )
        return joined if clients > MAX_DENSE_CLIENTS else joined.toarray(), targets

    model = LogisticRegression(warm_start=True, max_iter=300) if rows.has_labels else Ridge()

    def fitted(penalty: float, inputs: Any, targets: NDArray[Any]) -> Tensor:
        """A row of weights for each output, with the bias last."""
        model.set_params(**{"C": 1 / penalty} if rows.has_labels else {"alpha": penalty}).fit(inputs, targets)
        found = torch.from_numpy(np.column_stack([np.atleast_2d(model.coef_), model.intercept_]))
        if not rows.has_labels:
            return found
        weights = found.new_zeros(len(constant), found.shape[1])
        weights[:, -1] = np.log(LEAST_PROBABILITY)
        weights[model.classes_] = torch.cat([0 * found, found]) if len(found) == 1 else found
        return weights

    penalty, fit, validation = 1.0, _sampled(seed.split.fit), _sampled(seed.split.validation or rows)
    if seed.split.validation and not (fit.has_labels and len(np.unique(fit.labels())) < 2):
        training, (inputs, targets) = design(fit), design(validation)
        path = (fitted(each, *training).numpy() for each in PENALTIES)
        outputs = (torch.from_numpy(inputs @ weights[:, :-1].T + weights[:, -1]) for weights in path)
        penalty = PENALTIES[
            np.argmin([row_losses(each, torch.from_numpy(targets)).mean() for each in outputs])
        ]
        model.set_params(**{"warm_start": False} if rows.has_labels else {})  # The classes may differ.
    weights = fitted(penalty, *design(rows))
    slopes, offsets, bias = weights.split([weights.shape[1] - clients - 1, clients, 1], 1)
    biases = offsets + bias if with_offsets else bias
    return {client: linear(torch.cat([slopes, own], 1)) for client, own in enumerate(biases.split(1, 1))}


def _boosting(rows: Examples, outputs: int, seed: int) -> Formula:
    """With scikit-learn's defaults, but for smaller trees and for stopping early on a fifth of the rows."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    inputs, targets = _arrays(rows)
    counts = np.unique(targets, return_counts=True)[1] if rows.has_labels else np.array([len(rows)])
    can_split = counts.min() >= 2 and len(rows) >= 10 * len(counts)
    options = {"early_stopping": bool(can_split), "validation_fraction": 0.2, "max_leaf_nodes": 12}
    options |= {"max_iter": 300 if can_split else 30, "random_state": seed % 2**32}
    kind = HistGradientBoostingClassifier if rows.has_labels else HistGradientBoostingRegressor
    model = kind(**options).fit(inputs, targets.ravel())

    def predicted(inputs: Tensor) -> Tensor:
        if not rows.has_labels:
            return torch.from_numpy(model.predict(inputs.numpy()))[:, None]
        shares = np.zeros((len(inputs), outputs))
        shares[:, model.classes_] = model.predict_proba(inputs.numpy())
        return torch.from_numpy(shares).clamp(min=LEAST_PROBABILITY).log()

    return Formula(predicted)
