"""Running a dynamics on a risk, and recording whatever is asked for."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from widefed.errors import InputError
from widefed.wide.arrays import as_count, as_reals
from widefed.wide.dynamics import Dynamics
from widefed.wide.network import Network
from widefed.wide.risks import Risk, broadcast_to_teachers


@dataclass(frozen=True)
class History:
    """What `simulate` recorded. `history[name]` is the record of that name.

    Attributes:
        network: The network at the end.
        steps: The steps after which records were made.
        times: Those steps, multiplied by the dynamics' `lr`.
        records: By name, a tensor with an entry for each of `steps` along its first axis.
    """

    network: Network
    steps: list[int]
    times: list[float]
    records: dict[str, Tensor]

    def __getitem__(self, name: str) -> Tensor:
        return self.records[name]

    def __repr__(self) -> str:
        shapes = {name: list(values.shape) for name, values in self.records.items()}
        return f"History(steps {self.steps[0]} to {self.steps[-1]}, with records of the shapes {shapes})"


@torch.no_grad()
def simulate(
    network: Network,
    risk: Risk,
    dynamics: Dynamics,
    steps: int,
    *,
    record: Mapping[str, Callable[[Network], Tensor]] | None = None,
    every: int | Collection[int] | None = None,
    first_step: int = 0,
    on_step: Callable[[], None] | None = None,
) -> History:
    """Train a network by a dynamics on a risk, and record what happens.

    A repeat that diverges ends as NaN, and under descent does not affect the others.

    Args:
        network: The network at the start. It is not changed.
        risk: What it is trained to lower.
        dynamics: How its particles move.
        steps: The number of steps to take.
        record: Functions of the network, by name. By default the risk is recorded, as "risk".
        every: The steps between records, or the steps to record after. The start and the end always are.
        first_step: The last step of an earlier run, to continue it without drawing its batches again.
        on_step: Called after each step.

    Example:
        >>> from widefed import wide
        >>> risk = wide.TeacherRisk(wide.Network.random(2, dim=2, scaling="sum"))
        >>> students = wide.Network.random(20, dim=2, repeats=3)
        >>> history = wide.simulate(students, risk, wide.Descent(lr=0.1), steps=200, every=100)
        >>> history.steps, history["risk"].shape
        ([0, 100, 200], torch.Size([3, 3]))
        >>> (history["risk"][-1] < history["risk"][0] / 10).tolist()
        [True, True, True]
    """
    last = first_step + as_count(steps, "steps", 0)
    record = {"risk": risk} if record is None else record
    if not isinstance(record, Mapping):
        raise InputError('record should name functions of the network, as in {"risk": risk}.')
    steps_to_record: Collection[int] = ()
    if isinstance(every, Iterable):
        steps_to_record = {as_count(each, "Each step in every", 0) for each in every}
    elif every is not None:
        steps_to_record = range(first_step, last, as_count(every, "every", 1))
    network = broadcast_to_teachers(risk, network)
    recorded_steps, records = [], []
    for step in range(first_step, last + 1):
        if step in (first_step, last) or step in steps_to_record:
            recorded_steps.append(step)
            records.append(
                {name: as_reals(measure(network), f"What {name} records") for name, measure in record.items()}
            )
        if step < last:
            network = dynamics.step(network, risk.draw(step))
            if on_step:
                on_step()
    stacks = {name: torch.stack([each[name] for each in records]) for name in record}
    return History(network, recorded_steps, [step * dynamics.lr for step in recorded_steps], stacks)
