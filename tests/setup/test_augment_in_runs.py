"""Augmentation where it meets privacy and resuming."""

import pytest
from helpers import assert_same_model, run

import widefed


def test_a_private_run_draws_its_augmentation_from_its_secret():
    job = {"privacy": "gaussian:noise=1,seeded=true", "model": "linear"}
    first, second = (run(**job, augment="flip").model for _ in range(2))
    assert_same_model(first, second)
    assert not first[1].weight.equal(run(**job).model[1].weight)


def test_a_resume_refuses_another_function(tmp_path, without_reports):
    run(model="linear", augment=lambda x: x.flip(-1), out=tmp_path)
    with pytest.raises(widefed.InputError, match="augment gives other batches"):
        widefed.resume(tmp_path, rounds=2, augment=lambda x: x.flip(-2), progress=False)
    assert len(widefed.resume(tmp_path, rounds=2, augment=lambda x: x.flip(-1), progress=False).metrics) == 2
