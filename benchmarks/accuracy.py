"""The manual's tables of accuracy on MNIST: algorithms under label skew, and each kind of stage.

    python benchmarks/accuracy.py [algorithms] [personal] [robust] [compression] [devices] [privacy]

Where a row has a grid, its setting is chosen on validation rows under seed 0. Scores are from other seeds.
"""

import sys

import widefed
from widefed.studies.sweep.conclusions import paper_table

MNIST = {"data": "mnist", "model": "mlp2", "clients": 100, "per_round": 10, "rounds": 100, "eval_every": 5}
SKEWED = MNIST | {"partition": "shards", "local_epochs": 2}
SEEDS = [1, 2, 3, 4, 5]
LRS = {"lr": [0.01, 0.03, 0.1]}
ADAPTIVE = LRS | {"server_lr": [0.003, 0.01, 0.03]}
SLOW = SKEWED | {"speed": "lognormal:median=1000,sigma=1", "lr": 0.03, "weighting": "uniform"}
PRIVATE = MNIST | {"model": "linear", "clients": 3000, "per_round": 100, "eval_every": 100}


def grid_of(name, values):
    return LRS | {name: values}


# By table: the shared settings, the target accuracy, and each row's settings and grid.
TABLES = {
    "algorithms": (
        SKEWED,
        0.9,
        [
            ({"algorithm": "fedavg"}, LRS),
            ({"algorithm": "fedsgd", "local_epochs": 1}, {"lr": [0.03, 0.1, 0.3]}),
            ({"algorithm": "fedprox"}, grid_of("algorithm.mu", [0.01, 0.1, 1])),
            ({"algorithm": "scaffold"}, {"lr": [0.003, 0.01, 0.03, 0.1]}),
            ({"algorithm": "feddyn"}, grid_of("algorithm.alpha", [0.01, 0.1, 1])),
            ({"algorithm": "fedavgm"}, grid_of("algorithm.momentum", [0.3, 0.6, 0.9])),
            ({"algorithm": "fedadam"}, ADAPTIVE),
            ({"algorithm": "fedyogi"}, ADAPTIVE),
            ({"algorithm": "fedadagrad"}, ADAPTIVE),
            ({"algorithm": "best-client"}, LRS),
        ],
    ),
    "personal": (
        SKEWED | {"test_share": 0.2, "lr": 0.03, "eval_every": 100},
        None,
        [({"finetune": 1}, {}), ({"algorithm": "fedper"}, {}), ({"algorithm": "ditto"}, {})],
    ),
    "robust": (
        MNIST | {"eval_every": 100},
        None,
        [
            ({}, {}),
            *(
                ({"aggregate": rule, "faults": "sign-flip:per_round=2,scale=10"}, {})
                for rule in ("mean", "median", "trimmed-mean", "krum", "geometric-median")
            ),
        ],
    ),
    "compression": (
        SKEWED | {"lr": 0.03, "eval_every": 100},
        None,
        [
            ({"compress": name}, {})
            for name in (
                "none",
                "quantize:bits=8",
                "quantize:bits=2",
                "topk:fraction=0.1",
                "topk:fraction=0.01",
                "topk:fraction=0.01,feedback=false",
            )
        ],
    ),
    "devices": (
        SLOW | {"eval_every": 100},
        None,
        [
            ({}, {}),
            ({"deadline": 2}, {}),
            ({"deadline": 2, "stragglers": "partial"}, {}),
            ({"deadline": 2, "stragglers": "partial", "algorithm": "fednova"}, {}),
            ({"algorithm": "fedbuff", "rounds": 200, "eval_every": 200}, {}),
        ],
    ),
    "privacy": (
        PRIVATE,
        None,
        [
            ({}, {}),
            *(({"privacy": f"gaussian:epsilon={epsilon},clip=0.5,seeded=true"}, {}) for epsilon in (8, 2, 1)),
        ],
    ),
}


def chosen(settings, grid):
    if not grid:
        return {}
    tuning = settings | {"eval_every": settings["rounds"], "validation": 0.1}
    best = widefed.sweep(**tuning, vary=grid, progress=False).best.iloc[0]
    return {key: best[key].item() for key in grid}


def print_table(shared, target, rows):
    for own, grid in rows:
        choice = chosen(shared | own, grid)
        vary = {key: [value] for key, value in choice.items()} | {"seed": SEEDS}
        sweep = widefed.sweep(**shared | own, vary=vary, target_accuracy=target, progress=False)
        table = paper_table(sweep)
        figures = dict(zip(table.header, table.rows[0], strict=True))
        figures["Bytes up"] = f"{sweep.table['bytes_up'][0]:.4g}"
        print(own, figures, flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or TABLES:
        print(f"\n{name}")
        print_table(*TABLES[name])
