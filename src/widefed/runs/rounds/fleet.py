"""The clients' devices: how much work each does in a round, and how long that takes on a simulated clock."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from widefed.algorithms.spreads import Reals, read_spread
from widefed.data.federation import Indices
from widefed.engine.work import LocalWork
from widefed.errors import InputError
from widefed.randomness import Purpose, stream
from widefed.runs.settings import SPREAD_SETTINGS, Settings

MOST_STEPS = 10**12
# A client that needs exactly the time allowed is not late through rounding.
LENIENCY = 1 + 1e-12


@dataclass(frozen=True)
class Fleet:
    """An entry for each client. Its time is bytes/bandwidth + examples seen/speed."""

    drawn: dict[str, Reals]  # By setting, for those that are given.
    steps: Indices
    seconds: Reals  # Until it replies, or the server stops waiting for it. NaN without a clock.
    late: NDArray[np.bool_]

    @classmethod
    def of(cls, settings: Settings, work: LocalWork, sizes: Indices, bytes_down: int, bytes_up: int) -> Self:
        drawn = {
            name: read_spread(name, value).draw(len(sizes), stream(settings.seed, Purpose.DEVICES, position))
            for position, name in enumerate(SPREAD_SETTINGS)
            if (value := getattr(settings, name)) is not None
        }
        for name, values in drawn.items():
            if not ((values > 0) & (values < np.inf)).all():
                raise InputError(f"{name} gives some client 0 or infinity. Use a narrower distribution.")
        steps = work.usual_steps(sizes)
        if "work_factor" in drawn:
            scaled = np.floor(drawn["work_factor"] * steps + 0.5)
            steps = scaled.clip(np.sign(sizes), MOST_STEPS).astype(np.int64)
        if not drawn.keys() & {"speed", "bandwidth"}:
            return cls(drawn, steps, np.full(len(sizes), np.nan), np.zeros(len(sizes), bool))
        speed, deadline = drawn.get("speed", np.inf), settings.deadline or np.inf
        sending = (bytes_down + bytes_up * np.sign(sizes)) / drawn.get("bandwidth", np.inf)
        if settings.stragglers == "partial" and "speed" in drawn:
            examples = ((deadline * LENIENCY - sending) * speed).clip(0, work.examples_seen(sizes, steps))
            steps = np.maximum(work.steps_within(sizes, examples.astype(np.int64)), np.sign(sizes))
        seconds = sending + work.examples_seen(sizes, steps) / speed
        late = (seconds > deadline * LENIENCY) & (sizes > 0)
        if late[sizes > 0].all():
            raise InputError(
                f"No client can meet the deadline of {deadline:g} s: the fastest needs "
                f"{seconds[sizes > 0].min():.4g} s."
            )
        return cls(drawn, steps, np.minimum(seconds, deadline), late)

    def seconds_to_send(self, client: int, size: int) -> float:
        return float(size / self.drawn["bandwidth"][client]) if "bandwidth" in self.drawn else 0.0
