"""Scores beyond the loss and the accuracy. Each is a function of statistics that are taken block by block."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from widefed.data.federation import Indices
from widefed.data.trees import Tree, tree_leaves, tree_map
from widefed.engine import auroc
from widefed.engine.losses.labels import NO_CLASS, Labels

MetricFunction = Callable[[Any, Tensor], Any]
TOP_K = 5


class Metric(ABC):
    """The statistics of several blocks merge into those of all their rows."""

    keeps_rows: ClassVar[bool] = False  # Whether the statistics grow with the rows. Otherwise they are sums.
    higher_is_better: ClassVar[bool | None] = True

    @abstractmethod
    def statistics(self, outputs: Any, targets: Tensor) -> Tree: ...

    @abstractmethod
    def value(self, statistics: Any) -> float: ...

    def merge(self, parts: Sequence[Tree]) -> Tree:
        if self.keeps_rows:
            return tree_map(lambda *pieces: torch.cat(pieces), *parts)
        return torch.stack(list(parts)).sum(0) if len(parts) > 1 else parts[0]

    def of(self, parts: Sequence[Tree]) -> float:
        return self.value(self.merge(parts)) if parts else math.nan

    def without_each(self, groups: Sequence[Sequence[Tree]]) -> list[float]:
        """For a jackknife, the value on all groups but one. Each group is the parts of at least one row."""
        if self.keeps_rows or len(groups) < 2:
            others = ([*groups[:left_out], *groups[left_out + 1 :]] for left_out in range(len(groups)))
            return [self.or_nan([part for group in each for part in group]) for each in others]
        sums = torch.stack([self.merge(group) for group in groups])
        # Subtracting a group from the total could cancel, so the others are added.
        return [self.value(each) for each in torch.tensordot(1 - torch.eye(len(sums)).to(sums), sums, 1)]

    def or_nan(self, parts: Sequence[Tree]) -> float:
        """`of`, for a few rows. A user's function may refuse those, because they can lack a class."""
        try:
            return self.of(parts)
        except ValueError:
            return math.nan


class Tally:
    """The statistics of several metrics, over the blocks that it is shown."""

    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        self._metrics = metrics
        self.parts: dict[str, list[Tree]] = {name: [] for name in metrics}

    def add(self, outputs: Any, targets: Tensor) -> None:
        for name, metric in self._metrics.items():
            parts = self.parts[name]
            parts.append(tree_map(Tensor.cpu, metric.statistics(outputs, targets)))
            if not metric.keeps_rows:
                parts[:] = [metric.merge(parts)]


@dataclass(frozen=True)
class Classifier:
    """How a model's outputs predict classes."""

    labels: Labels
    gives_probabilities: bool  # Otherwise it gives logits.
    is_multi_label: bool  # Whether a row has several labels of 0 and 1, with an output for each.

    def scores(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each of the m labels that count: logits [m, classes], the class, and its place in its row."""
        labels, counted = self.labels, self.labels.counted(targets)
        if labels.class_axis is None:
            score = outputs.reshape(targets.shape).double()
            pair = (1 - score, score) if self.gives_probabilities else (torch.zeros_like(score), score)
            scores, classes = torch.stack(pair, -1), (targets > 0.5).long()
        else:
            scores, classes = outputs.movedim(labels.class_axis, -1).reshape(*targets.shape, -1), targets
            if labels.derive_labels:
                classes = labels.derive_labels(targets)
                counted = classes != NO_CLASS
            elif labels.predicts_next:
                classes, counted = classes.roll(-1, 1), counted.roll(-1, 1)
        index = counted.nonzero(as_tuple=True)
        # Indexing would copy the scores, of which a language model has many.
        logits = scores.flatten(0, -2) if len(index[0]) == counted.numel() else scores[index]
        return logits.log() if self.gives_probabilities else logits, classes[index].long(), index[-1]


@dataclass(frozen=True)
class ClassMetric(Metric):
    classifier: Classifier


class _FromCounts(ClassMetric):
    def statistics(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """For each class, how often it is predicted correctly, is the label, and is predicted."""
        logits, classes, places = self.classifier.scores(outputs, targets)
        best, predicted = logits.max(1)
        if self.classifier.is_multi_label:
            cases = places[(classes & predicted).bool()], places[classes.bool()], places[predicted.bool()]
            size = targets.shape[1]
        else:
            cases, size = (classes[classes == predicted], classes, predicted), logits.shape[1]
        counts = torch.stack([each.cpu().bincount(minlength=size) for each in cases]).double()
        return counts * math.nan if best.isnan().any() else counts


class F1(_FromCounts):
    """The mean of 2TP/(2TP + FP + FN) over the classes that occur or are predicted, or over all labels."""

    def value(self, statistics: Tensor) -> float:
        correct, actual, predicted = statistics
        scores = 2 * correct / (actual + predicted).clamp(min=1)
        return float((scores if self.classifier.is_multi_label else scores[actual + predicted != 0]).mean())


class BalancedAccuracy(_FromCounts):
    """The mean of TP/(TP + FN) over the classes that occur."""

    def value(self, statistics: Tensor) -> float:
        correct, actual, _ = statistics
        return float((correct / actual)[actual != 0].mean())


class _MeanOverLabels(ClassMetric):
    @abstractmethod
    def terms(self, logits: Tensor, classes: Tensor) -> Tensor: ...

    def statistics(self, outputs: Tensor, targets: Tensor) -> Tensor:
        terms = self.terms(*self.classifier.scores(outputs, targets)[:2]).double()
        return torch.stack([terms.sum(), terms.new_tensor(len(terms))])

    def value(self, statistics: Tensor) -> float:
        return float(statistics[0] / statistics[1])


class Top5(_MeanOverLabels):
    """The share of labels among the five highest scores. As for accuracy, the lower class wins a tie."""

    def terms(self, logits: Tensor, classes: Tensor) -> Tensor:
        own = logits.gather(1, classes[:, None])
        is_lower = torch.arange(logits.shape[1], device=logits.device) < classes[:, None]
        ahead = ((logits > own) | ((logits == own) & is_lower)).sum(1)
        return torch.where(logits.isnan().any(1), math.nan, (ahead < TOP_K).double())


class Perplexity(_MeanOverLabels):
    """exp(−mean log p(label)), whatever smoothing or class weights the loss has."""

    higher_is_better = False

    def terms(self, logits: Tensor, classes: Tensor) -> Tensor:
        return F.cross_entropy(logits, classes, reduction="none")

    def value(self, statistics: Tensor) -> float:
        return float((statistics[0] / statistics[1]).exp())


class AUROC(ClassMetric):
    """P(a positive outscores a negative), with ties as half, averaged over the classes that have both."""

    keeps_rows = True

    def statistics(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits, classes, places = self.classifier.scores(outputs, targets)
        logits = logits.double()
        # These order the rows as the probabilities do, and do not round to the same value near 1.
        return (
            logits[:, 1:] - logits[:, :1] if logits.shape[1] == 2 else logits.log_softmax(1),
            classes,
            places,
        )

    def value(self, statistics: tuple[Tensor, Tensor, Tensor]) -> float:
        if statistics[0].isnan().any():
            return math.nan
        areas = [auroc.area(scores, is_positive) for scores, is_positive, _ in self._problems(statistics)]
        return float(torch.tensor(areas, dtype=torch.float64).nanmean())

    def without_each(self, groups: Sequence[Sequence[Tree]]) -> list[float]:
        parts: list[Any] = [part for group in groups for part in group]
        owners = [position for position, group in enumerate(groups) for _ in group]
        of_rows = np.repeat(owners, [len(classes) for _, classes, _ in parts])
        areas = [
            auroc.areas_without_each(scores, is_positive, of_rows[rows], len(groups))
            for scores, is_positive, rows in self._problems(self.merge(parts))
        ]
        return torch.from_numpy(np.reshape(areas, (-1, len(groups)))).nanmean(0).tolist()

    def _problems(self, statistics: Any) -> Iterator[tuple[auroc.Reals, auroc.Mask, Indices | slice]]:
        """For each class or label: the scores, which are positive, and where they lie in the statistics."""
        scores, classes, places = (each.numpy() for each in statistics)
        if self.classifier.is_multi_label:
            for rows in np.split(np.argsort(places), np.bincount(places).cumsum()[:-1]):
                yield scores[rows, 0], classes[rows] == 1, rows
        elif scores.shape[1] == 1:
            yield scores[:, 0], classes == 1, slice(None)
        else:
            for each in np.unique(classes):
                yield scores[:, each], classes == each, slice(None)


@dataclass(frozen=True)
class R2(Metric):
    """1 − Σ(y − ŷ)²/Σ(y − ȳ)², averaged over the last axis of the targets. It does not depend on units."""

    labels: Labels
    origin: Tensor  # Near each column's values, so that Σy² − (Σy)²/n does not cancel.

    def statistics(self, outputs: Tensor, targets: Tensor) -> Tensor:
        values, predicted, counted = (
            each.reshape(-1, len(self.origin)) for each in (targets, outputs, self.labels.counted(targets))
        )
        centred, errors = values.double() - self.origin, values.double() - predicted
        terms = torch.ones_like(centred), centred, centred.square(), errors.square()
        return torch.stack([each.where(counted, 0).sum(0) for each in terms])

    def value(self, statistics: Tensor) -> float:
        count, total, squares, errors = statistics[:, statistics[0] > 1]
        spread = squares - total.square() / count
        # As in scikit-learn, a constant target scores 1 if it is predicted exactly, and otherwise 0.
        return float(torch.where(spread > 1e-12 * squares, 1 - errors / spread, 1 - errors.sign()).mean())


@dataclass(frozen=True)
class UserMetric(Metric):
    """A function of a whole set's outputs and targets. It gets copies on the CPU, in the target's units."""

    keeps_rows = True
    higher_is_better = None

    function: MetricFunction
    mean: tuple[float, ...] = (0.0,)
    deviation: tuple[float, ...] = (1.0,)

    def statistics(self, outputs: Any, targets: Tensor) -> Tree:
        if set(self.mean) == {0.0} and set(self.deviation) == {1.0}:
            return tree_map(Tensor.clone, (outputs, targets))
        mean, scale = (targets.new_tensor(each, dtype=torch.float64) for each in (self.mean, self.deviation))
        return (outputs.reshape(targets.shape) * scale + mean).reshape(outputs.shape), targets * scale + mean

    def value(self, statistics: tuple[Any, Tensor]) -> float:
        try:
            return float(self.function(*statistics))
        except Exception:
            # The loss shows that such a model has diverged, and the run then says why.
            if not all(each.isfinite().all() for each in tree_leaves(statistics[0])):
                return math.nan
            raise


CLASS_METRICS: dict[str, type[ClassMetric]] = {
    "f1": F1,
    "auroc": AUROC,
    "top5": Top5,
    "perplexity": Perplexity,
    "balanced_accuracy": BalancedAccuracy,
}
METRICS: dict[str, type[Metric]] = {**CLASS_METRICS, "r2": R2}
