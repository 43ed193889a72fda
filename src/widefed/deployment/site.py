"""A site's answers. Flower starts a new process for each, so what a site remembers lies in files."""

import hashlib
import re
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from widefed.data.federation import Federation
from widefed.data.preprocessing import Preprocessing
from widefed.data.records import Records
from widefed.deployment.messages import SPLITS, Message, grouped
from widefed.deployment.plan import Plan
from widefed.deployment.site_table import read_site
from widefed.deployment.survey import Survey, statistics
from widefed.engine.choice import Engine
from widefed.engine.learner import ModelState
from widefed.errors import InputError
from widefed.federated.client_states import ClientStates
from widefed.federated.clients import ClientRound
from widefed.federated.experiment import Experiment
from widefed.federated.state import ServerMessage
from widefed.io import folder as files
from widefed.reporter import Reporter
from widefed.setup.data_provider import FixedDataProvider
from widefed.setup.device import find_device, repeatable
from widefed.setup.prepare import prepare
from widefed.setup.stacking import engine_for

# What a site may set for itself.
LOCAL_SETTINGS = ("encoding", "sheet", "missing", "decimal", "dates", "device")
DIGEST = "table.sha256"


def _encoded(
    records: Records, federation: Federation, fitted: Preprocessing, device: torch.device, dtype: torch.dtype
) -> Federation:
    inputs = records.features.encode(fitted.inputs, dtype).to(device)
    return federation.over(inputs, records.targets.encode(fitted.target, device, dtype), fitted)


@dataclass(frozen=True)
class Site:
    plan: Plan
    name: str
    path: Path
    home: Path  # For the state of all its runs.
    local: dict[str, Any]

    def answer(self, letter: Message) -> Message:
        asked = letter.fields
        device = self.plan.settings["device"]
        missing = ",".join(
            str(each["missing"]) for each in (self.plan.settings, self.local) if "missing" in each
        )
        own = {"device": device, **self.local, "missing": missing or None}
        settings = self.plan.settings_with({**asked.get("settings", {}), **own})
        records, federation = read_site(self.plan, settings, self.name, self.path)
        kept = self.home / hashlib.sha256(f"{asked['run']} {self.name}".encode()).hexdigest()[:32]
        self._require_same_file(kept, is_first=asked["task"] == "survey" and not asked["resumes"])
        if asked["task"] == "survey":
            sizes = [len(getattr(federation, split) or ()) for split in SPLITS]
            found = statistics(self.plan, records, np.sort(federation.train.rows))
            return Message(Survey.model_validate({"site": self.name, "sizes": sizes, **found}).model_dump())
        with repeatable(find_device(settings)):
            fitted = Preprocessing.model_validate(asked["preprocessing"])
            experiment = prepare(
                settings, {}, FixedDataProvider(partial(_encoded, records, federation, fitted))
            )
            engine = engine_for([experiment], Reporter())
            letter = Message(
                asked, {name: each.to(experiment.learner.device) for name, each in letter.tensors.items()}
            )
            model = ModelState(letter.tensors["weights"], letter.under("buffers"))
            if asked["task"] == "score":
                return self._score(experiment, engine, model)
            return self._train(
                experiment, engine, ServerMessage(model, letter.under("broadcast")), letter, kept
            )

    def _require_same_file(self, kept: Path, is_first: bool) -> None:
        """The scaling, the held-out rows and the site's weight were all settled from the file as it was."""
        reading = {key: value for key, value in sorted(self.local.items()) if key != "device"}
        with self.path.open("rb") as file:
            digest = f"{hashlib.file_digest(file, 'sha256').hexdigest()} {reading!a}"
        if is_first:
            kept.mkdir(0o700, parents=True, exist_ok=True)
            files.write_whole(kept / DIGEST, digest)
        elif not (kept / DIGEST).is_file():
            raise InputError(f"What this site kept of the run, in {kept}, is gone.")
        elif (kept / DIGEST).read_text() != digest:
            raise InputError(
                f"{self.path}, or how it is read, has changed since the run began. Put it back, or start a "
                "new run."
            )

    def _score(self, experiment: Experiment, engine: Engine, model: ModelState) -> Message:
        sums = torch.zeros((len(SPLITS), 4), dtype=torch.float64)
        for row, split in zip(sums, SPLITS, strict=True):
            if data := getattr(experiment.federation, split):
                found = experiment.scorer(engine).score(model, data.pooled())
                row += torch.from_numpy(np.concatenate(astuple(found)))
        return Message(tensors={"scores": sums})

    def _train(
        self, experiment: Experiment, engine: Engine, sent: ServerMessage, letter: Message, kept: Path
    ) -> Message:
        """It starts from its state after the last round whose update the server accepted."""
        number, accepted = int(letter.fields["round"]), int(letter.fields["accepted"])
        own, states = np.array([self.plan.sites.index(self.name)]), ClientStates(len(self.plan.sites))
        if accepted and experiment.placement.clients_keep_state:
            device = str(experiment.learner.device)
            states.write(own, safetensors.torch.load_file(kept / f"{accepted}.safetensors", device))
        origin = states, sent, number, experiment.settings.seed
        clients = ClientRound(
            experiment.client_spec, engine.evaluator, *origin, experiment.federation.train, own, own[:0]
        )
        (replies,) = (clients.reply(trained) for trained in engine.executor.train([clients.task]))
        if experiment.placement.clients_keep_state:
            state = {name: rows.cpu().contiguous() for name, rows in replies.new_state.items()}
            files.write_whole(kept / f"{number}.safetensors", safetensors.torch.save(state))
            for old in kept.iterdir():
                if re.fullmatch(r"\d+\.safetensors", old.name) and int(old.stem) < accepted:
                    old.unlink(missing_ok=True)
        buffers = {name: replies.buffers[name] for name in experiment.messages.merged_buffers}
        loss_sum = replies.scalars["loss_sums"].double()
        return Message(tensors=grouped(message=replies.message, buffers=buffers) | {"loss_sum": loss_sum})
