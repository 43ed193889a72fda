"""With each feature, a run that is interrupted and resumed ends with the bits of an unbroken one."""

import gzip
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import assert_same_model, assert_same_run, random_clients, run, seeded
from torch import nn
from torch.nn import functional as F

import widefed
from widefed.algorithms import FedAvg

pytestmark = pytest.mark.usefixtures("without_reports")
ROUNDS = 4
OBJECTS = ("model", "data", "algorithm", "augment", "optimizer", "metrics")
CLIENTS = [(inputs.float(), labels) for inputs, labels in random_clients([12, 16, 12, 8], shape=(3, 8, 8))]
POOL = tuple(torch.cat(each) for each in zip(*CLIENTS, strict=True))
IMAGES = {"data": CLIENTS, "model": "mlp1", "batch_size": 4, "per_round": 2, "validation": 0.25}
WORDS = ["a", "b", "c"]
TEXTS = pd.DataFrame(
    [(" ".join([WORDS[row % 3], *WORDS[: row % 4]]) + f" {row}", WORDS[row % 3]) for row in range(24)],
    columns=["text", "label"],
)
TABLE = {"data": TEXTS, "target": "label", "text": "text", "clients": 2, "local_steps": 2}


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(192, 3)

    def forward(self, image, scale):
        noise = torch.randint(2, (len(image), 1))
        return {"logits": self.head(image.flatten(1) * scale + noise)}


class Distilled(FedAvg):
    def loss(self, client, model, inputs, targets):
        scores = model(inputs)
        return F.cross_entropy(scores, targets) + F.mse_loss(scores, client.global_model(inputs))


def with_inputs(join):
    return {"model": seeded(TwoInputs), "data": [(join(x, x[:, 0, 0, :1]), y) for x, y in CLIENTS]}


def partition_file():
    lines = "".join(f"{row},{row % 3}\n" for row in range(len(POOL[0])))
    Path("split.csv.gz").write_bytes(gzip.compress(f"row,client\n{lines}".encode()))
    return {"data": POOL, "partition": "split.csv.gz"}


def torchvision_transform():
    return {"augment": pytest.importorskip("torchvision.transforms.v2").RandomCrop(8, padding=1)}


def bert():
    transformers = pytest.importorskip("transformers")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.BertTokenizer({token: k for k, token in enumerate(tokens)}).save_pretrained("bert")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(tokens), max_position_embeddings=16, **sizes)
    seeded(lambda: transformers.BertModel(config)).save_pretrained("bert")
    return {**TABLE, "model": "hf:bert"}


def timm_resnet():
    timm = pytest.importorskip("timm")
    model = seeded(lambda: timm.create_model("test_resnet"))
    timm.models._hub.save_for_hf(model, "resnet", safe_serialization=True)
    return {"model": "timm:resnet", "image_size": 16, "freeze": "backbone"}


# Features that do not interfere share a case. A function first makes any files, in the current folder.
FEATURES = {
    "augment, adamw, clip_grad, warmup": {
        "augment": "crop+flip+cutout:pad=1,size=2",
        "optimizer": "adamw",
        "clip_grad": 0.5,
        "lr_schedule": "cosine:warmup=3",
    },
    "own augment, optimizer and metric": {
        "augment": lambda images: images + torch.randn_like(images),
        "optimizer": torch.optim.RMSprop,
        "lr": 0.001,
        "metrics": {"largest": lambda outputs, targets: float(outputs.max())},
    },
    "torchvision": torchvision_transform,
    "metrics, test_clients": {"data": POOL, "clients": 4, "test_clients": 0.25, "metrics": "f1,auroc"},
    "keep": {"keep": "best", "lr": 0.2},
    "patience": {"patience": 2, "lr": 0.2},
    "gzipped partition": partition_file,
    "dict inputs": lambda: with_inputs(lambda image, scale: {"image": image, "scale": scale}),
    "tuple inputs": lambda: with_inputs(lambda *both: both),
    "own loss": {"algorithm": Distilled()},
    **{name: {"algorithm": name} for name in ("moon", "fedrep", "fedlc", "power-of-choice")},
    "resnet20": {"model": "resnet20:norm=group", "local_steps": 1, "executor": "reference"},
    "lstm": {**TABLE, "model": "lstm:hidden=8"},
    "built-in lora": {"lora": "rank=2,dropout=0.1"},
    "hf": bert,
    "hf, lora": lambda: bert() | {"lora": "rank=2"},
    "timm, freeze": timm_resnet,
}
ON_BOTH_EXECUTORS = [*list(FEATURES)[:2], "dict inputs", "own loss", "moon", "fedrep", "hf, lora"]


def interrupt(state):
    if state.round == 2:
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("feature", "executor"),
    [*((each, "auto") for each in FEATURES), *((each, "reference") for each in ON_BOTH_EXECUTORS)],
)
def test_it_resumes_loads_and_predicts(feature, executor, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own = FEATURES[feature]
    job = {**IMAGES, "rounds": ROUNDS, "executor": executor, **(own() if callable(own) else own)}
    objects = {key: job[key] for key in OBJECTS if not isinstance(job.get(key, ""), str)}
    straight, folder = run(**job), tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        run(**job, out=folder, callbacks=[interrupt])
    monkeypatch.chdir(folder)
    for key in objects:
        with pytest.raises(widefed.InputError, match=f"Pass .* again.*{key}="):
            widefed.resume(folder, **objects | {key: None})
    widefed.resume(folder, **objects, progress=False)
    assert_same_run(folder, straight)
    if feature in ("keep", "patience"):  # Or the case would show nothing.
        assert straight.summary.get("best_round", straight.summary["rounds"]) < ROUNDS

    model = objects.get("model")
    assert_same_model(widefed.load(folder, model=model).model, straight.model)
    examples = TEXTS if job["data"] is TEXTS else (job["data"][0][0] if model else POOL[0])
    assert widefed.predict(folder, examples, model=model).equals(widefed.predict(straight, examples))


class Doubled(Distilled):
    def loss(self, client, model, inputs, targets):
        return 2 * super().loss(client, model, inputs, targets)


def test_another_optimizer_or_loss_is_refused_but_other_trained_weights_are_not(tmp_path):
    def given(seed):
        model = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 3)), seed)
        return {"model": model, "data": CLIENTS, "optimizer": torch.optim.RMSprop, "algorithm": Distilled()}

    run(**given(0), lr=0.001, executor="reference", out=tmp_path)
    edited = type("Distilled", (Doubled,), {})()
    for change in ({"optimizer": torch.optim.Adagrad}, {"algorithm": edited}):
        with pytest.raises(widefed.InputError, match="takes other steps"):
            widefed.resume(tmp_path, rounds=2, **given(0) | change)
    widefed.resume(tmp_path, rounds=2, **given(1), progress=False)
    assert_same_run(tmp_path, run(**given(0), lr=0.001, executor="reference", rounds=2))
