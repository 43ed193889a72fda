"""What a run leaves: in memory as a `RunRecord`, and in its folder as the same thing in files."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

import pandas as pd
import safetensors.torch
from pydantic import BaseModel
from torch import Tensor, nn

from widefed.config.toml import as_table, read_config
from widefed.data.preprocessing import Preprocessing
from widefed.engine.learner import copy_module
from widefed.errors import InputError, one_line
from widefed.federated.metrics import metrics_columns
from widefed.io import folder as files
from widefed.io.frozen import copy_on_write
from widefed.io.tables import REMEDY, read_csv
from widefed.text import listed

# A config.toml without these is not one that a run wrote.
RESOLVED_SETTINGS = ("clients", "per_round", "batch_size", "lr", "dtype")
# In place of None, so that type checkers ask for no test where a finished run has a value.
RarelyNone: TypeAlias = Any


class _SummaryKeys(BaseModel):
    """What readers rely on in summary.json."""

    status: Literal["unfinished", "finished", "diverged"]
    rounds: int
    parameters: int
    clients: int
    examples: int
    input_shape: list[int]
    outputs: int
    executor: str
    executor_reason: str
    versions: dict[str, str]
    failure: str | None = None
    data_notes: list[str] = []
    privacy_statement: str = ""
    kept_local: list[str]
    frozen_digest: str | None = None
    theory: dict[str, Any] | None = None


@dataclass(frozen=True)
class RunRecord:
    """A run's tables and model. Users get a `widefed.Result`, which adds the parts of the report."""

    settings: Mapping[str, Any] = field(repr=False)
    summary: Mapping[str, Any]
    metrics: pd.DataFrame = field(repr=False)
    clients: pd.DataFrame | RarelyNone = field(repr=False)
    labels: pd.DataFrame | RarelyNone = field(repr=False)
    model: nn.Module | RarelyNone = field(repr=False)
    folder: Path | None
    preprocessing: Preprocessing | None = field(default=None, repr=False)
    # By client, the entries of the `state_dict` that are its own. A result that was loaded has them in files.
    personal: Mapping[str, Mapping[str, Tensor]] = field(default_factory=dict, repr=False)

    def personal_model(self, client: str | int) -> nn.Module:
        """A copy of `model` with whatever this client, by its name in `clients`, has of its own."""
        if self.model is None or self.clients is None:
            raise InputError(
                "This result has no model. Finish the run, or pass your own model to widefed.load."
            )
        if "personal_model" not in self.clients:
            if self.summary["status"] == "unfinished" and self.settings["finetune"]:
                raise InputError("This run was interrupted before finetune made its personal models.")
            raise InputError(
                "This run has no personal models. They come from finetune, fedper, fedrep, fedbn, ditto and "
                "newton-offsets."
            )
        client, names = str(client), self.clients["client"].tolist()
        if client not in names:
            raise InputError(f"This run has no client {client!r}. Its clients are {listed(names)}.")
        model = copy_on_write(copy_module(self.model, share_frozen=True, lazily=False))
        position = names.index(client)
        if client in self.personal:
            load_tensors(model, self.personal[client])
        elif self.folder and self.clients["personal_model"][position]:
            path = self.folder / files.personal_file(position)
            try:
                load_tensors(model, safetensors.torch.load_file(path))
            except (OSError, safetensors.SafetensorError, RuntimeError) as error:
                raise InputError(
                    f"Cannot load {path} into the model ({one_line(error)}). {REMEDY}"
                ) from error
        return model


def load_tensors(model: nn.Module, tensors: Mapping[str, Tensor], required: Iterable[str] = ()) -> None:
    """Load part of a `state_dict`. The rest is not written to, so shared frozen weights stay shared."""
    if missing := [key for key in required if key not in tensors]:
        raise RuntimeError(f"it lacks {listed(missing)}")
    # A module's extra state need not be a tensor, and then a file cannot hold it.
    extras = {key: value for key, value in model.state_dict().items() if not isinstance(value, Tensor)}
    if unexpected := model.load_state_dict(extras | dict(tensors), strict=False).unexpected_keys:
        raise RuntimeError(f"the model has no {listed(unexpected)}")


def read_result(folder: Path) -> RunRecord:
    """A folder's tables, without its model. The run may be unfinished. Nothing in it is executed."""
    files.require_run(folder)
    files.require_training(folder)
    if files.holds_a_sweep(folder) or files.holds_a_comparison(folder):
        kind = "sweep" if files.holds_a_sweep(folder) else "comparison"
        raise InputError(
            f"{folder} holds a {kind}. Report on it alone, or name runs under {folder / 'runs'}."
        )
    summary = _read_summary(folder / files.SUMMARY)
    ended = summary["status"] != "unfinished"
    settings = as_table(config := read_config(folder / files.CONFIG))
    if not settings.keys() >= set(RESOLVED_SETTINGS):
        raise InputError(f"{folder / files.CONFIG} is damaged: settings are missing. Delete it. {REMEDY}")
    metrics = read_csv(folder / files.METRICS, metrics_columns(settings), growing=not ended)
    if metrics["round"].tolist() != list(range(1, 1 + (summary["rounds"] if ended else len(metrics)))):
        raise InputError(f"{folder / files.METRICS} is damaged: rounds are missing or out of order. {REMEDY}")
    clients = labels = None
    if ended:
        scores = ["loss", "accuracy"]
        if config.protects_examples:  # It has none on training rows.
            clients = read_csv(folder / files.CLIENTS, ["client", "examples"], optional=scores)
        else:
            clients = read_csv(folder / files.CLIENTS, ["client", "examples", *scores])
        if len(clients) != summary["clients"]:
            raise InputError(f"{folder / files.CLIENTS} should list {summary['clients']:,} clients. {REMEDY}")
    if (folder / files.LABELS).exists():
        labels = read_csv(folder / files.LABELS, ["client", "label", "examples"])
        if labels["examples"].sum() != summary["examples"]:
            raise InputError(f"{folder / files.LABELS} is damaged: its counts do not add up. {REMEDY}")
    return RunRecord(settings, summary, metrics, clients, labels, None, folder, read_preprocessing(folder))


def read_preprocessing(folder: Path) -> Preprocessing | None:
    path = folder / files.PREPROCESSING
    if not path.exists():
        return None
    record = files.read_record(path, REMEDY)
    del record["format"]
    return files.as_model(Preprocessing, record, path, REMEDY)


def _read_summary(path: Path) -> dict[str, Any]:
    summary = files.read_record(path, REMEDY)
    files.as_model(_SummaryKeys, summary, path, REMEDY, strict=True)
    return summary
