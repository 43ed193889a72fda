"""Finding how a loss uses its labels, from its gradient on synthetic outputs.

A label is ignored if it makes the loss favour no output over another. So a wrapper or a hand-written mask
is treated like PyTorch's own `ignore_index`.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from widefed.compiler.ops import MEAN
from widefed.compiler.torch_internals import Intercept, aten
from widefed.engine.learner import Loss
from widefed.engine.losses.class_axis import class_axes
from widefed.engine.losses.labels import NO_CLASS, Labels
from widefed.errors import InputError

MIN_ROWS, MAX_OUTPUTS = 4, 1 << 22
TARGETS_AT_ONCE = 1 << 20
# An output that is valid both as a logit and as a probability.
NEUTRAL = 0.5
# Just outside the range of probabilities, where a squared error pushes back and a cross-entropy does not.
OUT_OF_RANGE = 1.25
CONFIDENT_LOGIT = 10.0
MAX_ROWS_CHECKED = 64


def find_labels(loss: Loss, outputs: Any, batch: Tensor, targets: Sequence[Tensor]) -> Labels:
    """`outputs` belong to the targets `batch`. `targets` has those of every split, training rows first.

    Raises `InputError` for a label that is not a class and that the loss refuses.
    """
    labels = _LossProbe(loss, outputs, batch).describe(targets)
    ignored_rows = bool(labels.ignored) and not all(
        labels.counted(rows).reshape(len(rows), -1).any(1).all() for rows in _chunks(targets[:1])
    )
    return replace(labels, has_ignored_rows=ignored_rows)


def _chunks(targets: Sequence[Tensor]) -> Iterator[Tensor]:
    for each in targets:
        yield from each.split(max(1, TARGETS_AT_ONCE // max(1, math.prod(each.shape[1:]))))


class _Evaluation(NamedTuple):
    loss: float
    gradient: Tensor


class _LossProbe:
    def __init__(self, loss: Loss, outputs: Any, batch: Tensor) -> None:
        self._loss = loss
        self._outputs, self._batch = outputs, batch.cpu()
        self._generator = torch.Generator().manual_seed(0)
        # What the loss passed to PyTorch's own losses.
        self._ignore_index: int | None = None
        self._class_weights: Tensor | None = None
        self._calls_binary_loss = False

    def _on_cpu(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """On a GPU, a label out of range would end the process instead of raising."""

        def moved(value: Any) -> Any:
            if isinstance(value, torch.device):
                return torch.device("cpu")
            return value.cpu() if isinstance(value, Tensor) else value

        if op.overloadpacket in (aten.nll_loss_forward, aten.nll_loss2d_forward):
            weights, reduction, self._ignore_index = args[2:5]
            if weights is not None and reduction == MEAN:
                self._class_weights = weights.detach().cpu().double()
        if op.overloadpacket in (aten.binary_cross_entropy, aten.binary_cross_entropy_with_logits):
            self._calls_binary_loss = True
        given: Any = fx.node.map_aggregate((args, kwargs), moved)
        return op(*given[0], **given[1])

    def describe(self, targets: Sequence[Tensor]) -> Labels:
        outputs, batch = self._outputs, self._batch
        with warnings.catch_warnings(action="ignore"), Intercept(self._on_cpu), suppress(Exception):
            self._loss(outputs, batch)
        is_by_row = isinstance(outputs, Tensor) and outputs.shape[:1] == batch.shape[:1]
        if not (is_by_row and outputs.is_floating_point()):
            return self._from_ignore_index(targets)
        if outputs.numel() == batch.numel():
            return self._describe_single_outputs(targets)
        if axes := class_axes(outputs, batch):
            values = torch.cat([chunk.unique() for chunk in _chunks(targets)]).unique().cpu()
            labels = self._describe_class_scores(axes, values)
            axis = axes[0] if len(axes) == 1 else labels.class_axis
            return labels if axis is None else self._with_derived_labels(targets[0], labels, axis)
        return replace(self._from_ignore_index(targets), decomposes=False)

    def _from_ignore_index(self, targets: Sequence[Tensor]) -> Labels:
        """For outputs that cannot be synthesised, rely on the `ignore_index` that PyTorch was given."""
        index = self._ignore_index
        if index is None or not any((chunk == index).any() for chunk in _chunks(targets)):
            return Labels()
        return Labels(ignored=(index,))

    def _targets(self, values: Tensor | Sequence[float], rows: int = MIN_ROWS) -> Tensor:
        """Targets that repeat these values."""
        cycle, shape = torch.as_tensor(values).to(self._batch.dtype), (rows, *self._batch.shape[1:])
        return cycle[torch.arange(math.prod(shape)) % len(cycle)].view(shape)

    def _constant_outputs(self, rows: int, level: float = NEUTRAL) -> Tensor:
        return torch.full((rows, *self._outputs.shape[1:]), level, dtype=self._outputs.dtype)

    @torch.enable_grad()
    def _evaluate(self, outputs: Tensor, targets: Tensor) -> _Evaluation | None:
        """The loss and its gradient, with 0 for NaN. None if the loss raises."""
        outputs.requires_grad_()
        with warnings.catch_warnings(action="ignore"), Intercept(self._on_cpu):
            try:
                value = self._loss(outputs.clone(), targets.clone())
                if not getattr(value, "requires_grad", False):
                    return _Evaluation(float(value), torch.zeros_like(outputs))
                (gradient,) = torch.autograd.grad(value, outputs, materialize_grads=True)
            except Exception:
                return None
        return _Evaluation(float(value.detach()), gradient.nan_to_num(0))

    def _gradient_for(self, label: float, counted: float) -> Tensor | None:
        """The gradient of rows that hold only `label`. If the loss refuses them, add a `counted` row."""
        targets = self._targets([label])
        found = self._evaluate(self._constant_outputs(MIN_ROWS), targets)
        if found is None:
            targets[0] = counted
            found = self._evaluate(self._constant_outputs(MIN_ROWS), targets)
        return None if found is None else found.gradient[1:]

    def _is_ignored_beside(self, label: float, other: float, axis: int | None) -> bool:
        """Whether `label` also gets no gradient beside another, and at random outputs.

        A Dice loss gives none to a batch without foreground, nor a softmax to a row of equal targets.
        """
        chosen = torch.rand(self._targets([0]).shape, generator=self._generator) < 0.5
        chosen.view(-1)[:2] = torch.tensor([True, False])
        targets = self._targets([label]).where(chosen, self._targets([other]))
        found = self._evaluate(self._random_outputs(MIN_ROWS), targets)
        if found is None:
            return True
        pulled = found.gradient.ne(0) if axis is None else found.gradient.ne(0).any(axis)
        return not pulled.reshape(chosen.shape)[chosen].any()

    def _random_outputs(self, rows: int) -> Tensor:
        return self._constant_outputs(rows).uniform_(0.4, 0.6, generator=self._generator)

    def _describe_single_outputs(self, targets: Sequence[Tensor]) -> Labels:
        """Describe a loss with one output for each target: a regression, or labels of 0 and 1."""
        # A missing target is written as NaN, or as a number at one end of the range.
        ends = torch.stack([end for chunk in _chunks(targets) for end in chunk.nan_to_num(0).aminmax()])
        candidates = {ends.min().item(), ends.max().item()}
        if any(chunk.isnan().any() for chunk in _chunks(targets)):
            candidates.add(math.nan)
        gradients = ((label, self._gradient_for(label, 1)) for label in candidates)
        without_gradient = [label for label, each in gradients if each is not None and not each.any()]
        ignored = tuple(
            label for label in without_gradient if self._is_ignored_beside(label, float(label != 1), None)
        )
        labels = Labels(ignored=ignored)
        threshold = self._threshold()
        if threshold is not None and (
            self._calls_binary_loss
            or all(((chunk == 0) | (chunk == 1) | ~labels.counted(chunk)).all() for chunk in _chunks(targets))
        ):
            return self._with_reduction(replace(labels, threshold=threshold), [0, 1])
        # A regression's gradient also vanishes where the output happens to be right.
        labels = self._with_reduction(labels, [0, 1] if 0 not in labels.ignored else [1])
        return labels if labels.decomposes and not labels.averages_rows else replace(labels, ignored=())

    def _threshold(self) -> float | None:
        """0 for a loss on logits, and ½ for one on probabilities."""
        targets = self._targets([0, 1, 1])

        def pull(level: float) -> tuple[float, float]:
            """How strongly outputs at this level are pulled down where the label is 0, and up where 1."""
            found = self._evaluate(self._constant_outputs(len(targets), level), targets)
            if found is None or not math.isfinite(found.loss):
                return 0, 0
            gradient = found.gradient.reshape(targets.shape)
            return float(gradient[targets == 0].sum()), -float(gradient[targets == 1].sum())

        below, above = pull(-OUT_OF_RANGE), pull(OUT_OF_RANGE)
        # A softmax over one-hot targets pulls equally at every level.
        if min(*below, *above) > 0 and below[1] > 1.01 * above[1]:
            return 0.0
        return 0.5 if below[1] <= 0 and min(*pull(0.25), *pull(0.75)) > 0 else None

    def _favoured(self, targets: Tensor, axis: int) -> Tensor:
        """At each position, the class whose score the loss would raise most."""
        found = self._evaluate(self._constant_outputs(len(targets)), targets)
        if found is None:
            return torch.full_like(targets, NO_CLASS)
        lowest, favoured = found.gradient.min(axis)
        return favoured.where(lowest < found.gradient.amax(axis), NO_CLASS).reshape(targets.shape)

    def _describe_class_scores(self, axes: list[int], values: Tensor) -> Labels:
        def counted_classes(axis: int) -> list[int]:
            some = range(min(self._outputs.shape[axis], 5))
            return [label for label in some if (self._favoured(self._targets([label]), axis) == label).any()]

        # With as many classes as positions, the shapes allow two axes. The loss favours labels on one.
        found = {axis: counted_classes(axis) for axis in axes}
        axis = max(axes, key=lambda axis: len(found[axis]))
        counted, classes = found[axis], self._outputs.shape[axis]
        if len(axes) > 1 and not counted:
            return Labels(decomposes=False)
        labels, is_class = Labels(class_axis=axis), (values >= 0) & (values < classes)
        candidates = self._not_favoured(values[is_class], axis) if counted else []
        ignored = []
        for label in (*candidates, *values[~is_class].tolist()):
            gradient = self._gradient_for(label, counted[0] if counted else 0)
            if gradient is not None and torch.equal(gradient.amin(axis), gradient.amax(axis)):
                is_plain = label == self._ignore_index or label not in candidates
                if is_plain or self._is_ignored_beside(label, counted[0], axis):
                    ignored.append(label)
            elif label not in candidates:
                if gradient is None:
                    raise InputError(
                        f"The data hold the label {label}, but the model has {classes} outputs, "
                        f"so labels must run from 0 to {classes - 1}."
                    )
                return Labels(decomposes=False)  # To this loss, a target is not the number of a class.
        labels = replace(labels, ignored=tuple(ignored))
        if counted and self._batch[0].numel() > 1:
            labels = self._with_positions(labels, axis, counted)
        return self._with_reduction(labels, counted or [0])

    def _with_derived_labels(self, targets: Tensor, labels: Labels, axis: int) -> Labels:
        """A loss may derive its labels from the targets, for example by masking all after an end token.

        If real targets show that, the classes that it favours stand for the labels in every batch.
        """
        if self._loss is F.cross_entropy or targets.is_floating_point():
            return labels
        rows = min(MAX_ROWS_CHECKED, max(MIN_ROWS, MAX_OUTPUTS // self._outputs[0].numel()))
        sample = targets[torch.linspace(0, len(targets) - 1, rows).long()].cpu()
        favoured = self._favoured(sample, axis)
        expected = sample.where(labels.counted(sample), NO_CLASS)
        expected = expected.roll(-1, 1) if labels.predicts_next else expected
        if favoured.equal(expected) or (favoured == NO_CLASS).all():
            return labels

        def confident_of(classes: Tensor) -> Tensor:
            outputs = self._constant_outputs(rows)
            index = classes.reshape(outputs.select(axis, 0).shape).clamp(0, outputs.shape[axis] - 1)
            return outputs.scatter(axis, index.unsqueeze(axis), CONFIDENT_LOGIT)

        # A loss that picks the hardest labels, or that pulls towards a mean, favours other classes too.
        at_favoured = self._evaluate(confident_of(favoured), sample)
        at_expected = self._evaluate(confident_of(expected), sample)
        at_random = self._evaluate(self._random_outputs(rows), sample)
        if not (at_favoured and at_expected and at_random and at_favoured.loss <= at_expected.loss):
            return labels
        if not at_random.gradient.ne(0).any(axis).reshape(sample.shape).equal(favoured != NO_CLASS):
            return labels

        def derive_labels(batch: Tensor) -> Tensor:
            return self._favoured(batch.cpu(), axis).to(batch.device)

        return Labels(class_axis=axis, ignored=labels.ignored, decomposes=False, derive_labels=derive_labels)

    def _not_favoured(self, classes: Tensor, axis: int) -> list[int]:
        """The classes that the loss may ignore. Trying many at a time rules most of them out."""
        if self._loss is F.cross_entropy or not len(classes):
            return []
        labels_in_row = self._batch[0].numel()
        rows = max(MIN_ROWS, min(MAX_OUTPUTS // self._outputs[0].numel(), len(classes)))
        left = [
            some[~torch.isin(some, self._favoured(self._targets(some, rows), axis))]
            for some in classes.split(rows * labels_in_row)
        ]
        return torch.cat(left).tolist()

    def _with_positions(self, labels: Labels, axis: int, counted: list[int]) -> Labels:
        """A loss may score only some positions of a sequence, and may score each on the next label."""
        draws = torch.randint(len(counted), (self._targets([0]).numel(),), generator=self._generator)
        targets = self._targets(torch.tensor(counted)[draws])
        favoured = self._favoured(targets, axis)

        def matches(aligned: Tensor) -> bool:
            return bool(((aligned == targets) | (aligned == NO_CLASS)).all())

        shifted = not matches(favoured) and matches(favoured.roll(1, 1))
        # Random outputs tell fixed positions from a loss that picks the hardest ones.
        found = self._evaluate(self._random_outputs(len(targets)), targets)
        if found is None:
            return labels
        scored = found.gradient.ne(0).any(axis).reshape(targets.shape).roll(int(shifted), 1)
        is_fixed = scored.any() and not scored.all() and (scored == scored[0]).all()
        return replace(labels, predicts_next=shifted, positions=scored[0] if is_fixed else None)

    def _with_reduction(self, labels: Labels, counted: list[int]) -> Labels:
        """Find the weights under which the losses of two halves give that of the whole."""
        targets, outputs = self._targets(counted[-1:], 6), self._constant_outputs(6)
        targets[:2] = counted[0]
        if labels.ignored:
            targets[0] = labels.ignored[0]
            targets[1].view(-1)[: targets[1].numel() // 2] = labels.ignored[0]
        # Outputs that vary by position would make the halves' mean losses alike.
        varying = [size if axis in (0, labels.class_axis) else 1 for axis, size in enumerate(outputs.shape)]
        outputs += (0.8 * torch.rand(varying, generator=self._generator) - 0.4).to(outputs)
        halves = slice(0, 2), slice(2, None)
        found = [self._evaluate(outputs[rows].clone(), targets[rows]) for rows in (slice(None), *halves)]
        whole, *parts = (each.loss if each else math.nan for each in found)
        weighted = self._class_weights is not None and labels.class_axis is not None
        for guess in (
            replace(labels, class_weights=self._class_weights if weighted else None),
            replace(labels, averages_rows=True),
        ):
            first, second = (guess.weight(targets[rows]) for rows in halves)
            if math.isclose(whole * (first + second), first * parts[0] + second * parts[1], rel_tol=1e-5):
                return guess
        return replace(labels, decomposes=False)
