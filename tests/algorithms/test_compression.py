"""Compression against values by hand, its own promises, and the size of a real packing."""

import numpy as np
import pytest
import torch
from helpers import assert_same_metrics, assert_same_model, exactly, pushing, random_clients, run
from hypothesis import given
from hypothesis import strategies as st

from widefed.algorithms.compression import Quantize, TopK


def streams(count):
    return map(np.random.default_rng, range(count))


def test_top_k_sends_the_largest_and_later_what_it_held_back():
    # It sends 5 of (5, −3, 2), then −6 of (5, −6, 4), then 10 of (10, −3, 6), then 8 of (5, −6, 8).
    job = pushing((5, -3, 2)) | {"rounds": 4}
    result = run(**job, compress="topk:fraction=0.3")
    assert result.model.x.tolist() == exactly([15, -6, 8])
    assert result.metrics.loc[0, ["bytes_up", "bytes_down"]].tolist() == [8 + 4, 3 * 8]
    assert run(**job, compress="topk:fraction=0.3,feedback=false").model.x.tolist() == exactly([20, 0, 0])


def test_each_client_has_its_own_largest_entries_and_its_own_memory():
    x = run(**pushing((3, 2), (0.1, -0.3)), compress="topk:fraction=0.5", rounds=2, server_lr=2).model.x
    assert x.tolist() == exactly([3, 4 - 0.6])


def test_top_k_of_everything_is_fedavg():
    job = {"model": "mlp1", "data": random_clients([25, 12]), "rounds": 3}
    whole, plain = run(**job, compress="topk:fraction=1"), run(**job)
    assert_same_model(whole.model, plain.model)
    assert_same_metrics(whole.metrics, plain.metrics)


def test_a_fraction_counts_as_it_was_written():
    assert TopK(0.07).apply(torch.ones(1, 100), ()).sum() == 7


def test_quantisation_goes_up_with_the_share_of_the_gap_and_so_is_unbiased():
    # Two bits between 0 and 3 are the whole numbers.
    update = torch.tensor([0, 0.25, 1.5, 2, 2.9, 3], dtype=torch.float64)
    sent = Quantize(2).apply(update.expand(4000, -1), streams(4000))
    assert ((sent == update.floor()) | (sent == update.ceil())).all()
    assert sent.mean(0).tolist() == pytest.approx(update.tolist(), abs=0.025)


@given(bits=st.integers(1, 12), bucket=st.integers(1, 40), length=st.integers(1, 70), seed=st.integers(0, 99))
def test_a_quantised_update_unpacks_from_as_many_bytes_as_are_counted(bits, bucket, length, seed):
    update = torch.from_numpy(np.random.default_rng(seed).normal(size=(1, length)))
    rule = Quantize(bits, bucket)
    sent, levels, extremes = rule.apply(update, streams(1))[0], [], []
    for true, arrived in zip(update[0].split(bucket), sent.split(bucket), strict=True):
        gap = (true.max() - true.min()) / (2**bits - 1)
        level = ((arrived - true.min()) / gap).nan_to_num(0).round()
        assert (true.min() + level * gap).tolist() == exactly(arrived.tolist())
        assert (arrived - true).abs().max() <= gap + 1e-12
        levels += [f"{int(each):0{bits}b}" for each in level]
        extremes += [true.min().item(), true.max().item()]
    packed = np.packbits([int(bit) for bit in "".join(levels)]).tobytes() + np.array(extremes).tobytes()
    assert rule.bytes_sent(length, 8) == len(packed)


def test_quantisation_draws_afresh_for_each_client_and_round():
    update = [0.0, 1.0, *[0.5] * 200]
    for clients, rounds in ((2, 1), (1, 2)):
        x = run(**pushing(*[update] * clients), compress="quantize:bits=1", rounds=rounds).model.x / rounds
        assert 0.35 < (x == 0.5).double().mean() < 0.65
