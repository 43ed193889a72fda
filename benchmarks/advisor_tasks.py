"""The advisor's method was developed on the tasks in `SETTLING`, and is reported on those in `REPORTED`.

A task names its data, its model and its partition. Every other setting is widefed's default.
"""

import os
from pathlib import Path

HEART = {"data": str(Path(os.environ.get("WIDEFED_DATA", "")) / "heart" / "heart.csv"), "target": "disease"}
SPLITS = {"iid": "iid", "shards": "shards", "dirichlet": "dirichlet:alpha=0.3"}


def task(name):
    data, model, split = name.split()
    if data != "heart":
        clients = 10 if data == "digits" else 100
        return {"data": data, "model": model, "partition": SPLITS[split], "clients": clients}
    if split == "hospitals":
        return {**HEART, "model": model, "client_column": "hospital"}
    return {**HEART, "model": model, "drop": "hospital", "clients": 4}


SETTLING = [
    "digits mlp1 iid",
    "digits linear shards",
    "digits cnn1 dirichlet",
    "digits mlp1 shards",
    "heart mlp2 hospitals",
    "heart linear iid",
    "fashion-mnist linear iid",
    "fashion-mnist mlp1 dirichlet",
    "mnist mlp2 shards",
    "mnist cnn1 dirichlet",
]
REPORTED = [
    "mnist linear iid",
    "mnist mlp2 iid",
    "mnist mlp1 shards",
    "mnist cnn1 iid",
    "fashion-mnist linear shards",
    "fashion-mnist mlp1 iid",
    "fashion-mnist mlp2 shards",
    "fashion-mnist cnn1 dirichlet",
    "digits linear iid",
    "digits mlp2 dirichlet",
    "digits cnn1 iid",
    "heart linear hospitals",
    "heart mlp1 iid",
    # The margin below a failed learning rate was chosen with "digits cnn1 iid" in view, but not these.
    "digits cnn1 shards",
    "digits resnet1 iid",
    "digits mlp2 iid",
    "heart mlp1 hospitals",
    "heart mlp2 iid",
]
