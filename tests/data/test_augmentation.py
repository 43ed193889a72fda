"""Augmented batches against torchvision, and augmented runs against each other."""

import itertools
import random

import numpy as np
import pytest
import torch
from helpers import assert_agrees_with_reference, assert_same_model, random_clients, run
from scipy.stats import chisquare
from torch import nn

import widefed
from widefed.config.settings import FROM_PYTHON, read_settings
from widefed.data.augmentation import keyed_uniforms
from widefed.data.federation import BatchKey, Examples, Federation, Source
from widefed.data.preprocessing import ArrayInputs, Preprocessing, Target
from widefed.errors import InputError
from widefed.setup.augmentation import augmented

v2 = pytest.importorskip("torchvision.transforms.v2")

MEAN, DEVIATION = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)
NORMALIZE = v2.Normalize(MEAN, DEVIATION)
PIXELS = torch.randint(1, 256, (40, 3, 5, 7), generator=torch.Generator().manual_seed(0)).double() / 255
IMAGES = {"data": random_clients([5, 9, 12], (2, 6, 6)), "model": "linear", "batch_size": 4}
ALL = "crop+flip+cutout:pad=2,size=3"


def training_rows(augment, inputs=None, targets=None):
    """By default, `PIXELS` standardised as a named set is."""
    scaling = {"mean": [255 * each for each in MEAN], "deviation": [255 * each for each in DEVIATION]}
    described = ArrayInputs(shape=(3, 5, 7), pixels=True, **scaling)
    fitted = Preprocessing(inputs=described, target=Target(name="y", labels=True)) if inputs is None else None
    rows = Examples.in_order(
        NORMALIZE(PIXELS) if inputs is None else inputs, torch.arange(40) if targets is None else targets
    )
    settings = read_settings({"data": "own", "augment": FROM_PYTHON if callable(augment) else augment})
    federation = Federation(Source(rows, preprocessing=fitted), ["0"], rows)
    return augmented(federation, settings, {"augment": augment})[0].train


def batches(train, rows, seed=0):
    return train.training_batches(rows, (BatchKey(seed, 1, 0, 0, step) for step in itertools.count()))


def matches(images, candidates):
    """Which of the candidates each image is."""
    nearest = (images[:, None] - torch.stack(candidates)).abs().flatten(2).amax(2).min(1)
    assert nearest.values.max() < 1e-12
    return nearest.indices


def test_crop_and_flip_give_each_of_torchvisions_results_equally_often():
    padded = v2.functional.pad(PIXELS[7], [2])
    crops = [v2.functional.crop(padded, top, left, 5, 7) for top in range(5) for left in range(5)]
    possible = [NORMALIZE(each) for each in (*crops, *map(v2.functional.hflip, crops))]
    train = training_rows("crop+flip:pad=2")
    images, targets = batches(train, np.full((40, 25), 7))
    assert chisquare(matches(images, possible).bincount(minlength=50)).pvalue > 0.01
    assert targets.eq(7).all()
    assert train.inputs.equal(NORMALIZE(PIXELS))


@pytest.mark.parametrize("size", [3, 4])
def test_cutout_erases_a_square_around_each_pixel_equally_often(size):
    possible = []
    for line, column in itertools.product(range(5), range(7)):
        top, left = line - size // 2, column - size // 2
        possible.append(NORMALIZE(PIXELS[0]))
        possible[-1][:, max(top, 0) : top + size, max(left, 0) : left + size] = 0
    images, _ = batches(training_rows(f"cutout:size={size}"), np.zeros((30, 20), np.int64))
    assert chisquare(matches(images, possible).bincount(minlength=35)).pvalue > 0.01


def test_each_part_of_a_key_gives_unrelated_draws():
    keys = [BatchKey(a, b, c, 0, d) for a, b, c, d in itertools.product([0, 1, 2**63 - 1], *[range(3)] * 3)]
    correlations = np.corrcoef(keyed_uniforms(keys, 2500)) - np.eye(len(keys))
    assert np.abs(correlations).max() < 0.1


@pytest.mark.parametrize(
    "augment", [ALL, v2.RandomRotation(30), lambda x: x + np.random.rand() + random.random()]
)
def test_a_batch_depends_on_its_key_and_not_on_its_neighbours(augment, monkeypatch):
    monkeypatch.setattr("widefed.data.augmentation.CPU_BLOCK_BYTES", 3 * PIXELS[0].nbytes)
    train, rows, state = training_rows(augment), np.arange(40).reshape(5, 8), torch.get_rng_state()
    together, _ = batches(train, rows)
    alone, _ = train.training_batches(rows[3:4], iter([BatchKey(0, 1, 0, 0, 3)]))
    assert alone.equal(together[24:32])
    assert not batches(train, rows, seed=1)[0].equal(together)
    assert torch.get_rng_state().equal(state)


def test_a_torchvision_transform_draws_for_each_image_and_sees_pixels_from_zero_to_one():
    images, _ = batches(training_rows(v2.Compose([v2.RandomInvert()])), np.zeros((1, 40), np.int64))
    assert 10 < matches(images, [NORMALIZE(PIXELS[0]), NORMALIZE(1 - PIXELS[0])]).sum() < 30


def test_white_in_the_digits_is_white_for_a_transform():
    inverted = run(augment=v2.RandomInvert(1), dtype="float64")
    by_hand = run(augment=lambda x: (1 - 2 * 0.3052) / 0.3763 - x, dtype="float64")
    assert_same_model(inverted.model, by_hand.model, 1e-9)


@pytest.mark.parametrize("augment", ["flip", v2.RandomHorizontalFlip()])
def test_only_the_image_in_a_dict_is_changed(augment):
    inputs = {"age": torch.arange(40.0), "scan": PIXELS}
    changed, _ = batches(training_rows(augment, inputs), np.full((1, 20), 3))
    assert changed["age"].eq(3).all()
    assert set(matches(changed["scan"], [PIXELS[3], PIXELS[3].flip(-1)]).tolist()) == {0, 1}


@pytest.mark.parametrize("faults", ["none", "label-flip:share=0.4"])
def test_a_function_changes_training_rows_and_no_others(faults):
    test = random_clients([20], (2, 6, 6), seed=1)[0]
    given = {**IMAGES, "test": test, "faults": faults, "rounds": 2, "dtype": "float64"}
    ours = run(**given, augment=lambda x: x.mul_(-1).transpose(2, 3))
    theirs = run(**given | {"data": [(-x.transpose(2, 3), y) for x, y in IMAGES["data"]]})
    assert_same_model(ours.model, theirs.model, 1e-12)
    assert ours.summary["test_loss"] == pytest.approx(theirs.summary["test_loss"], abs=1e-12)


def test_it_follows_a_datasets_own_random_transform():
    class Noisy(torch.utils.data.Dataset):
        def __init__(self, sign):
            self.sign = sign

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return self.sign * (PIXELS[index] + torch.rand(3, 5, 7)), index % 2

    ours, theirs = (
        run(data=[Noisy(1)], model="linear", augment=torch.neg),
        run(data=[Noisy(-1)], model="linear"),
    )
    assert_same_model(ours.model, theirs.model)


@pytest.mark.parametrize("augment", [ALL, v2.RandomErasing()])
def test_the_executors_agree_at_any_chunk_size(augment, level):
    assert_agrees_with_reference(**IMAGES, augment=augment, chunk_size=2, local_epochs=2, rounds=2)


def test_each_run_of_a_sweep_equals_the_run_alone():
    given = {**IMAGES, "rounds": 2, "dtype": "float64", "progress": False}
    sweep = widefed.sweep(vary={"augment": ["none", "flip", "crop:pad=1"], "seed": [0, 1]}, **given)
    for each in sweep.results:
        alone = run(**given, augment=each.settings["augment"], seed=each.settings["seed"])
        assert_same_model(each.model, alone.model, 1e-9)
    assert len({each.metrics["train_loss"].iloc[-1] for each in sweep.results}) == 6


@pytest.mark.parametrize("augment", ["crop+flip", "changes.py:noisy"])
def test_a_resumed_run_has_the_same_bits(augment, tmp_path, monkeypatch, level):
    (tmp_path / "changes.py").write_text(
        "import torch\n\ndef noisy(x):\n    return x + torch.randn_like(x)\n"
    )
    monkeypatch.chdir(tmp_path)
    straight = run(model="linear", augment=augment, rounds=2, local_steps=3)
    run(model="linear", augment=augment, local_steps=3, out="run")
    monkeypatch.chdir(tmp_path.parent)
    assert_same_model(widefed.resume(tmp_path / "run", rounds=2, progress=False).model, straight.model)
    assert straight.settings["augment"] in ("crop+flip:pad=4", f"{tmp_path / 'changes.py'}:noisy")


@pytest.mark.parametrize(
    ("augment", "given", "message"),
    [
        ("flp", {}, "Did you mean 'flip'"),
        ("crop:pad=4+flip", {}, "give their parameters last"),
        ("crop+flip:size=3", {}, "Unknown crop.flip parameter 'size'"),
        ("flip+flip", {}, "names flip twice"),
        ("crop:pad=0", {}, "pad should be greater"),
        ("crop:pad=5", {}, "Use a pad below 5"),
        ("cutout", {}, "Use a size up to 5"),
        ("flip", {"inputs": torch.zeros(40, 6)}, r"has the shape \[6\]"),
        ("flip", {"inputs": torch.zeros(40, 8, 8, 3)}, "channels first"),
        ("flip", {"targets": torch.zeros(40, 5, 7)}, "a value for each pixel"),
        ("missing.py:f", {}, "does not exist"),
        (nn.Dropout, {}, "not the class Dropout"),
        (lambda x: None, {}, "returned a value of type NoneType"),
        (lambda x: x[1:], {}, r"returned reals of shape \[3, 3, 5, 7\]"),
        (lambda x: x / 0, {}, "NaN or infinite"),
        (lambda x, y: x, {}, "failed on a batch"),
        (lambda x, calls=itertools.count(): x + next(calls), {}, "different results"),  # noqa: B008
        (v2.RandomCrop(4), {}, "keep the inputs' form"),
        (v2.Compose([v2.RandomApply([NORMALIZE])]), {}, "Normalize"),
        (v2.ColorJitter(0.2), {"inputs": NORMALIZE(PIXELS)}, "ColorJitter needs pixels from 0 to 1"),
    ],
)
def test_what_cannot_work_is_refused(augment, given, message):
    with pytest.raises(InputError, match=message):
        training_rows(augment, **given)
