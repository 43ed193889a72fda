"""Running an algorithm's functions on made-up clients, to learn what it sends and to catch mistakes early."""

import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from widefed.algorithms.distributions import Reals
from widefed.algorithms.dp_sgd import ReadsSecretRows
from widefed.algorithms.views import UPDATE, AcceptedMessages, Client, Named, Server
from widefed.data.federation import Indices
from widefed.engine.learner import Learner
from widefed.engine.model_copies import model_with
from widefed.errors import InputError, one_line
from widefed.federated.resolved_config import SCORES, ResolvedConfig, read_rows
from widefed.federated.roster import NEVER, Roster, RoundCandidates
from widefed.randomness import Purpose, fork_global_rngs, seed_global_rngs, stream

# The middle one's results must not change when the other two do.
CLIENTS, COMPARED = 3, 1
PACKAGES = (Path(__file__).parents[1], Path(torch.__file__).parent)


@dataclass(frozen=True)
class DryRun:
    """Shapes are one client's."""

    message: Mapping[str, torch.Size]
    broadcast: Mapping[str, tuple[torch.Size, torch.dtype]]
    kept_local: list[str]
    state_bytes: int
    checksum: float  # It changes if the functions do.


def run_dry(config: ResolvedConfig, learner: Learner, rounds: int, roster: Roster) -> DryRun:
    """A user's algorithm is run for a few of the `rounds`. It must be pure and not mix clients."""
    with fork_global_rngs(learner.device), torch.no_grad():
        return _DryRunner(config, learner, roster).run(rounds)


class _DryRunner:
    def __init__(self, config: ResolvedConfig, learner: Learner, roster: Roster) -> None:
        self._config, self._learner, self._length = config, learner, sum(learner.layers)
        self._roster, self._generator = roster, torch.Generator().manual_seed(0)

    def run(self, rounds: int) -> DryRun:
        is_users, layers = self._config.has_user_algorithm, self._learner.layers
        weights = self._random(self._length)
        kept: Named = self._named("server_state", self._call("server_state", weights))
        first = self._named("client_state", self._call("client_state", weights))
        state, checksum = {key: value.expand(CLIENTS, *value.shape) for key, value in first.items()}, 0.0
        selects, lr = self._config.algorithm.has_own("select"), self._config.algorithm.default_server_lr
        train, copy = (
            self._roster.train,
            partial(model_with, self._learner, dict(self._learner.template.named_buffers())),
        )
        ids = torch.from_numpy(np.resize(np.flatnonzero(train.sizes), (CLIENTS, 1))).to(weights.device)
        for number in sorted({1, 2, max(1, rounds // 2), rounds}) if is_users else (1,):
            server = Server(weights, kept, lr, number, layers, 0.5, len(self._roster), copy)
            if selects:
                cohort = self._select(server, self._roster)
                if number <= 2:  # On the scale of the other terms, which sum over the weights.
                    checksum += self._length * float(np.abs(np.sin(cohort + 1)).sum())
            received = self._named("broadcast", self._call("broadcast", kept))
            steps = weights.new_tensor([[2], [3], [5]])
            # A built-in algorithm is run only for its shapes, so its clients need no weights of their own.
            start = weights + self._random(CLIENTS, self._length) if is_users else weights.expand(CLIENTS, -1)
            client = Client(
                start, received, state, 10 * steps, steps, steps, 0.1, number, layers, self._score
            )
            client = replace(client, id=ids, model_with=copy, reader=partial(read_rows, self._config, train))
            results = self._clients_side(client if is_users else _rows(client, slice(0, 1)))
            message = results["client_update"]
            if is_users:
                if self._config.algorithm.reads_messages:
                    accepted = AcceptedMessages(message, ids[:, 0], client.examples[:, 0])
                    server = replace(server, accepted=accepted)
                weights, kept = stepped = self._servers_side(server, message)
                self._clients_side(_rows(client, slice(0, 1)))
                self._require_apart(client, results)
                if not _same(_tensors(stepped), _tensors(self._servers_side(server, message))):
                    raise self._impure("server_update", "depends on more than its arguments")
                state = dict(results["remember"])
                # Only the rounds that every length of run has, since a run may be extended.
                for each in _tensors([results, stepped]) if number <= 2 else ():
                    checksum += float(each.double().nan_to_num(0, 0, 0).abs().sum())
        local = self._call("kept_local", self._learner.template)
        self._require(
            "kept_local", isinstance(local, Iterable) and not isinstance(local, str), "a list of names"
        )
        return DryRun(
            {key: value.shape[1:] for key, value in message.items()},
            {key: (value.shape, value.dtype) for key, value in received.items()},
            list(local),
            sum(value.nbytes for value in first.values()) + selects * np.array(NEVER).nbytes,
            checksum,
        )

    def _select(self, server: Server, roster: Roster) -> Indices:
        """On the run's own clients, because a rule may depend on their number. The losses are made up."""

        def history() -> Tensor:
            rows = np.stack([np.arange(len(roster)) % server.round, _losses(np.arange(len(roster)))], 1)
            return torch.from_numpy(np.where(rows[:, :1] > 0, rows, NEVER))

        def cohort() -> Indices:
            candidates = RoundCandidates(roster, stream(0, Purpose.COHORT, server.round), _losses, history)
            ids = self._call("select", server, candidates)
            return roster.cohort(ids, f"{self._config.algorithm_name}.select returned")

        first = cohort()
        if self._config.has_user_algorithm and not np.array_equal(first, cohort()):
            raise InputError(
                f"{self._config.algorithm_name}.select chose other clients when it was called again, so the "
                "run would not repeat. Draw with clients.sample, or from the global generator of PyTorch, "
                "NumPy or Python, and keep nothing between calls."
            )
        return first

    def _clients_side(self, client: Client) -> dict[str, Named]:
        has_own, count = self._config.algorithm.has_own, len(client.start)
        vector, trained = (count, self._length), client.start.flip(-1).mul_(0.1).add_(client.start)
        results: dict[str, Named] = {}
        for function in filter(has_own, ("correction", "personal_correction")):
            pair = self._call(function, client)
            form = "(λ, c), where λ is a number or has shape [clients, 1], and c is a tensor like the weights"
            self._require(function, isinstance(pair, tuple) and len(pair) == 2, form)
            slope, offset = pair
            self._require(
                function, isinstance(slope, int | float) or _is(slope, (), (count,), (count, 1)), form
            )
            self._require(function, _is(offset, vector, vector[1:], (1, self._length)), form)
            results[function] = {"": torch.as_tensor(slope).to(offset).reshape(-1, 1) * client.start + offset}
        if has_own("gradient"):
            results["gradient"] = {"": self._general_step(client, trained)}
        message = results["client_update"] = self._named(
            "client_update", self._call("client_update", client, trained)
        )
        self._require(
            "client_update", _is(message.get(UPDATE), vector), f"a dict whose {UPDATE!r} is like the weights"
        )
        for key, value in message.items():
            valid = value.shape[:1] == (count,) and value.dtype == trained.dtype and value.numel() > 0
            self._require("client_update", valid, f"a row for each client, in the weights' dtype, as {key!r}")
        results["remember"] = self._like(
            "remember", self._call("remember", client, trained, message), client.state
        )
        if has_own("personal_weights"):
            results["personal_weights"] = {"": (own := self._call("personal_weights", client))}
            valid = _is(own, vector) and own.dtype == trained.dtype
            self._require("personal_weights", valid, "a tensor like the weights")
        if has_own("bid"):
            results["bid"] = {"": (bid := self._call("bid", client, trained))}
            self._require("bid", _is(bid, (count,), (count, 1)), "one number for each client")
        return results

    def _general_step(self, client: Client, weights: Tensor) -> Tensor:
        points: list[Tensor] = []

        def gradient_at(point: Tensor) -> Tensor:
            points.append(point)
            return point.expand_as(weights).sin()

        direction: Tensor = self._call("gradient", client.during_step(slice(None)), weights, gradient_at)
        valid = bool(points) and _is(direction, weights.shape) and direction.dtype == weights.dtype
        self._require("gradient", valid, "a tensor like the weights, after calling gradient_at at least once")
        return direction

    def _servers_side(self, server: Server, message: Named) -> tuple[Tensor, Named]:
        pair = self._call("server_update", server, {key: value.mean(0) for key, value in message.items()})
        valid = isinstance(pair, tuple) and len(pair) == 2 and _is(pair[0], server.weights.shape)
        self._require(
            "server_update",
            valid and pair[0].dtype == server.weights.dtype,
            "(weights, state), with weights like the server's",
        )
        return pair[0], self._like("server_update", pair[1], server.state)

    def _require_apart(self, client: Client, results: Mapping[str, Named]) -> None:
        factors = client.start.new_tensor([7, 1, -3])

        def perturbed(rows: Tensor) -> Tensor:
            return (rows.movedim(0, -1) * factors.abs() + (factors - 1) / 2).movedim(-1, 0).to(rows.dtype)

        columns: dict[str, Any] = {
            name: perturbed(getattr(client, name))
            for name in ("start", "examples", "steps", "effective_steps")
        }
        others = replace(
            client, **columns, state={key: perturbed(value) for key, value in client.state.items()}
        )
        for function, named in self._clients_side(others).items():
            for key, rows in named.items():
                ours, theirs = rows[COMPARED].double(), results[function][key][COMPARED].double()
                if not torch.allclose(ours, theirs, rtol=1e-5, atol=0, equal_nan=True):
                    raise InputError(
                        f"{self._config.algorithm_name}.{function} mixes clients: one's result depends on "
                        "the others beside it. Its tensors have a row for each client, so give every norm, "
                        "sum or mean dim=-1 and keepdim=True."
                    )

    def _call(self, function: str, *arguments: Any) -> Any:
        name, algorithm = f"{self._config.algorithm_name}.{function}", self._config.algorithm
        if not self._config.has_user_algorithm:
            return getattr(algorithm, function)(*arguments)
        seed_global_rngs(self._learner.device, 0, Purpose.ALGORITHM)
        given, attributes = _tensors(arguments), _attributes(algorithm)
        copies = [tensor.clone() for tensor in (*given, *_tensors(attributes))]
        try:
            result = getattr(algorithm, function)(*arguments)
        except ReadsSecretRows:
            raise
        except Exception as error:
            raise InputError(f"{name} failed{_place(error)} ({one_line(error)}).") from error
        now = [*_tensors(arguments), *_tensors(_attributes(algorithm))]
        if not _same(now, copies) or repr(attributes) != repr(_attributes(algorithm)):
            raise self._impure(function, "changes its arguments or the algorithm itself")
        return result

    def _impure(self, function: str, fault: str) -> InputError:
        return InputError(
            f"{self._config.algorithm_name}.{function} {fault}. Return new tensors, and keep what must be "
            "remembered in server_state or client_state, which checkpoints hold."
        )

    def _named(self, function: str, result: Any) -> dict[str, Tensor]:
        valid = isinstance(result, Mapping) and all(
            isinstance(key, str) and isinstance(value, Tensor) and value.device == self._learner.device
            for key, value in result.items()
        )
        self._require(function, valid, "a dict from names to tensors, on the weights' device")
        return dict(result)

    def _like(self, function: str, result: Any, before: Named) -> Named:
        state = self._named(function, result)
        ours, theirs = ({key: list(value.shape) for key, value in each.items()} for each in (state, before))
        origin = "client_state" if function == "remember" else "server_state"
        self._require(
            function, ours == theirs, f"a state with the entries that {origin} made, {theirs}, not {ours}"
        )
        return state

    def _require(self, function: str, valid: bool, form: str) -> None:
        if not valid:
            raise InputError(f"{self._config.algorithm_name}.{function} must return {form}.")

    def _score(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        self._config.require_readable(SCORES)
        loss = weights.square().mean(-1, keepdim=True)
        return loss, 1 / (1 + loss)

    def _random(self, *shape: int) -> Tensor:
        return (
            torch.rand(shape, generator=self._generator)
            .sub_(0.5)
            .to(self._learner.device, self._learner.dtype)
        )


def _losses(clients: Indices) -> Reals:
    return 1.5 + np.sin(clients, dtype=np.float64)


def _rows(client: Client, rows: slice) -> Client:
    return replace(client.during_step(rows), scorer=client.scorer)


def _is(value: Any, *shapes: Sequence[int]) -> bool:
    return isinstance(value, Tensor) and value.shape in shapes


def _same(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return [each.shape for each in first] == [each.shape for each in second] and all(
        torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in zip(first, second, strict=True)
    )


def _attributes(algorithm: object) -> dict[str, Any]:
    """Its own and its classes'."""
    return {
        key: value.copy() if isinstance(value, list | dict | set) else value
        for holder in (*reversed(type(algorithm).__mro__), algorithm)
        for key, value in vars(holder).items()
        if not key.startswith("__")
    }


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Client | Server):
        value = vars(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, Tensor) else []


def _place(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, PACKAGES))]
    return f" at line {own[-1].lineno} of {Path(own[-1].filename).name}" if own else ""
