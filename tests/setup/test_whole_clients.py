"""The partition natural, and test clients, which must have no effect on the model."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_agrees_with_reference, assert_same_model, random_clients, run
from tables import COLUMNS, FRAME, federation_of

import widefed
from widefed import InputError

SITES = FRAME.assign(site=[f"site {row % 10}" for row in range(len(FRAME))])
PRIVATE = {"privacy": "gaussian:noise=1", "public": SITES[:30].assign(age=np.arange(30) + 0.5)}


def holdings(names, examples):
    return {name: set(examples.held_by(holder)) for holder, name in enumerate(names)}


@pytest.mark.parametrize(("share", "held"), [(0.01, 1), (0.3, 3), (0.9, 9)])
def test_test_clients_are_whole_clients_of_the_same_partition(share, held):
    everyone = federation_of("digits", partition="dirichlet")
    federation = federation_of("digits", partition="dirichlet", test_clients=share)
    unseen = holdings(federation.unseen_names, federation.unseen)
    assert (len(unseen), len(federation.names)) == (held, 10 - held)
    assert holdings(federation.names, federation.train) | unseen == holdings(everyone.names, everyone.train)


def test_the_partitions_seed_chooses_them():
    def chosen(**seeds):
        return tuple(federation_of(random_clients([2] * 20), test_clients=0.25, **seeds).unseen_names)

    assert chosen(seed=1, partition_seed=4) == chosen(seed=2, partition_seed=4) == chosen(seed=4)
    assert len({chosen(seed=seed) for seed in range(5)}) == 5


def test_their_rows_affect_neither_the_model_nor_its_scaling():
    job = {**COLUMNS, "test_clients": 0.3, "model": "linear"}
    is_unseen = SITES["site"].isin(federation_of(SITES, **job).unseen_names)
    changed = SITES.assign(age=SITES["age"].mask(is_unseen, 500), blood=SITES["blood"].mask(is_unseen, "AB"))
    first, second = run(data=SITES, **job), run(data=changed, **job)
    assert first.preprocessing == second.preprocessing
    assert_same_model(first.model, second.model)


def test_their_own_test_rows_go_with_them():
    federation = federation_of(SITES[:80], test=SITES[80:], **COLUMNS, test_clients=0.2)
    is_unseen = SITES["site"].isin(federation.unseen_names)
    assert sorted(federation.unseen.rows) == list(SITES.index[is_unseen])
    assert (
        sorted(federation.test.rows)
        == sorted(federation.own_test.rows)
        == list(SITES[~is_unseen].index[-32:])
    )
    assert federation.unseen.inputs is federation.train.inputs


def test_a_group_that_trains_is_not_scored_as_unseen():
    visits = SITES.assign(patient=[f"p{row % 20}" for row in range(100)] + ["traveller"] * 20)
    federation = federation_of(visits, **COLUMNS, group="patient", test_clients=0.3)
    scored = visits.iloc[federation.unseen.rows]
    assert len(scored) == 30
    assert not set(scored["patient"]) & set(visits["patient"][federation.train.rows])
    assert "Left out 6 rows" in federation.source.notes[-1]
    with pytest.raises(InputError, match="Every group of 'patient'"):
        federation_of(visits.assign(patient=visits.index // 10), **COLUMNS, group="patient", test_clients=0.3)


def test_under_privacy_no_client_decides_whether_another_trains():
    def training(frame):
        return set(federation_of(frame, **COLUMNS, **PRIVATE, test_clients=0.5).names)

    everyone = training(SITES)
    for site in SITES["site"].unique():
        assert training(SITES[SITES["site"] != site]) == everyone - {site}


def test_a_saved_partition_repeats_the_run_gzipped_too(tmp_path):
    job = {"model": "linear", "test_clients": 0.25, "validation": 0.1, "local_steps": 2}
    first = run(**job, partition="dirichlet", clients=12, out=tmp_path / "run")
    table = pd.read_csv(tmp_path / "run" / "partition.csv")
    table.to_csv(tmp_path / "partition.csv.gz", index=False)
    assert table["client"].nunique() == 12
    assert_same_model(run(**job, partition=tmp_path / "partition.csv.gz").model, first.model)
    resumed = widefed.resume(tmp_path / "run", rounds=2, progress=False)
    assert_same_model(resumed.model, run(**job, partition="dirichlet", clients=12, rounds=2).model)
    (tmp_path / "cut.csv.gz").write_bytes((tmp_path / "partition.csv.gz").read_bytes()[:-20])
    with pytest.raises(InputError, match=r"Cannot read .*cut\.csv\.gz"):
        run(partition=tmp_path / "cut.csv.gz")


def test_both_executors_with_personal_models():
    assert_agrees_with_reference(data=random_clients([5, 6, 7, 8]), test_clients=0.5, algorithm="fedper")


def test_natural_samples_the_datas_own_clients():
    def sample(clients, **settings):
        federation = federation_of(
            SITES, **COLUMNS, partition="natural", clients=clients, test_share=0, **settings
        )
        for name, rows in holdings(federation.names, federation.train).items():
            assert rows == set(SITES.index[SITES["site"] == name])
        assert len(federation.names) == (clients or 10)
        return set(federation.names)

    assert sample(3) < sample(6) < sample(None)
    assert sample(3) != sample(3, seed=1)
    assert sample(3) == sample(3, seed=1, partition_seed=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": "cifar10", "partition": "natural"}, "cifar10 does not.*mnist, femnist, shakespeare"),
        ({"data": (torch.zeros(20, 2), torch.arange(20) % 2), "partition": "natural"}, "whose each row is"),
        ({"data": SITES, **COLUMNS, "partition": "natural", "clients": 11}, "only 10 of their own"),
        ({"data": SITES, **COLUMNS, **PRIVATE, "partition": "natural", "clients": 5}, "cannot take a sample"),
        ({"data": SITES, **COLUMNS, **PRIVATE, "test_clients": 0.001}, "gives 0 of 10 clients"),
        ({"clients": 1, "test_clients": 0.1}, "leaves none to train"),
        ({"data": "quadratic", "test_clients": 0.1}, "test_clients does not apply"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(InputError, match=message):
        run(**settings)
