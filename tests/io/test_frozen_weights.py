"""Frozen weights stay out of checkpoints, and out of model files if a backbone supplies them."""

import json
import shutil

import pytest
import torch
from helpers import assert_same_model, assert_same_run, random_clients, run, seeded, usable_peft
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import widefed
from widefed import InputError
from widefed.io import frozen

pytestmark = pytest.mark.usefixtures("without_reports")
DATA = random_clients([9, 12], shape=(160,))
JOB = {"data": DATA, "executor": "reference"}


def net(backbone=0, head=0):
    """Its frozen layer has 100 KiB."""
    first = seeded(lambda: nn.Linear(160, 160), backbone).requires_grad_(False)
    return nn.Sequential(first, nn.Tanh(), seeded(lambda: nn.Linear(160, 3), head))


def header_of(folder):
    with safe_open(folder / "checkpoint.safetensors", "pt") as file:
        return json.loads(file.metadata()["widefed"])


def interrupt(_run):
    raise KeyboardInterrupt


def test_the_checkpoint_leaves_them_out_and_an_own_models_file_is_whole(tmp_path):
    result = run(**JOB, model=net(), out=tmp_path)
    assert (tmp_path / "checkpoint.safetensors").stat().st_size < 10_000
    assert header_of(tmp_path)["format"] == 2
    assert not (tmp_path / "frozen.safetensors").exists()
    plain = net(backbone=1)
    plain.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_same_model(plain, result.model)
    assert_same_model(widefed.load(tmp_path, model=net(backbone=1)).model, result.model)


def test_one_changed_value_is_refused_and_the_folder_gives_the_weights_back(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(**JOB, model=net(), rounds=3, callbacks=[interrupt], out=tmp_path)
    other = net(head=1)
    other[0].weight[7, 7] = other[0].weight[7, 7].nextafter(torch.tensor(1.0))
    with pytest.raises(InputError, match=r"frozen weights differ.*frozen\.safetensors"):
        widefed.resume(tmp_path, model=other, data=DATA)
    other.load_state_dict(load_file(tmp_path / "frozen.safetensors"), strict=False)
    widefed.resume(tmp_path, model=other, data=DATA, progress=False)
    assert_same_run(tmp_path, run(**JOB, model=net(), rounds=3))


def test_the_digest_is_computed_once_however_many_checkpoints_there_are(tmp_path, monkeypatch):
    monkeypatch.setattr("widefed.federated.run.Run.checkpoints_every_round", True)
    digests = []
    monkeypatch.setattr(
        frozen, "sha256_of", lambda *given, real=frozen.sha256_of: digests.append(1) or real(*given)
    )
    run(**JOB, model=net(), rounds=4, out=tmp_path)
    assert len(digests) == 1
    widefed.resume(tmp_path, model=net(), data=DATA, rounds=8, progress=False)
    assert len(digests) == 2


def test_a_checkpoint_of_format_1_goes_on_supplying_its_frozen_weights(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("widefed.callbacks.run_writer.frozen_digest", lambda _: None)
        run(**JOB, model=net(), out=tmp_path)
    for rounds in (2, 3):
        assert header_of(tmp_path)["format"] == 1
        assert "frozen_digest" not in header_of(tmp_path)
        widefed.resume(tmp_path, model=net(backbone=rounds), data=DATA, rounds=rounds, progress=False)
    assert_same_run(tmp_path, run(**JOB, model=net(), rounds=3))


@pytest.mark.parametrize("version", [1, 2])
def test_a_frozen_layers_statistics_are_part_of_the_backbone(version, tmp_path, monkeypatch):
    def normalised(mean):
        norm = nn.BatchNorm1d(160).requires_grad_(False).eval()
        norm.running_mean += mean
        return {"model": nn.Sequential(norm, net()[2]), "data": DATA}

    if version == 1:
        monkeypatch.setattr("widefed.callbacks.run_writer.frozen_digest", lambda _: None)
    run(**normalised(1), out=tmp_path)
    given = normalised(2)
    if version == 2:
        with pytest.raises(InputError, match="frozen weights differ"):
            widefed.resume(tmp_path, **given)
        given["model"].load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert widefed.resume(tmp_path, rounds=3, **given, progress=False).summary["executor"] == "batched"
    assert_same_run(tmp_path, run(**normalised(1), rounds=3))


def test_a_built_in_model_resumes_where_the_seed_draws_other_weights(tmp_path, monkeypatch):
    job = {**JOB, "model": "mlp1", "freeze": "backbone"}
    straight = run(**job, rounds=2)
    run(**job, out=tmp_path)
    monkeypatch.setattr(nn.init, "kaiming_uniform_", nn.init.kaiming_normal_)
    widefed.resume(tmp_path, data=DATA, rounds=2, progress=False)
    assert_same_run(tmp_path, straight)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(InputError, match="seed draws other weights"):
        widefed.resume(tmp_path, data=DATA, rounds=3)


def test_a_sweeps_results_hold_one_backbone_until_one_is_written_to(tmp_path):
    trained = widefed.sweep(
        **JOB, model=net(), vary={"lr": [0.1, 0.2, 0.3]}, rounds=1, out=tmp_path, progress=False
    )
    loaded = widefed.load(tmp_path, model=net())
    for sweep in (trained, loaded):
        weights = [result.model[0].weight for result in sweep.results]
        assert len({torch._C._data_address(weight) for weight in weights}) == 1
        weights[1].data += 1
        assert [weight.equal(net()[0].weight) for weight in weights] == [True, False, True]


@pytest.fixture
def vit(tmp_path):
    """The folder of a tiny pretrained model, and a function that saves other weights there."""
    transformers = pytest.importorskip("transformers")
    config = transformers.ViTConfig(
        image_size=8,
        patch_size=4,
        hidden_size=16,
        intermediate_size=512,
        num_hidden_layers=1,
        num_attention_heads=2,
    )

    def save(seed):
        seeded(lambda: transformers.ViTModel(config), seed).save_pretrained(tmp_path / "vit")

    save(0)
    return tmp_path / "vit", save


IMAGES = [(inputs.float(), labels) for inputs, labels in random_clients([8, 8], shape=(3, 8, 8))]
ADAPTED = {"data": IMAGES, "lora": "rank=2", "optimizer": "adam", "lr": 0.1, "executor": "reference"}


def test_peft_loads_the_adapters_and_widefed_the_rest(vit, tmp_path, monkeypatch):
    from peft import PeftModel
    from transformers import AutoModelForImageClassification, ViTModel

    monkeypatch.chdir(tmp_path)
    result = run(**ADAPTED, model="hf:vit", rounds=2, finetune=1, out=tmp_path / "run")
    monkeypatch.chdir(tmp_path / "run")
    base = AutoModelForImageClassification.from_pretrained(vit[0], num_labels=3)
    # transformers 5.15 has left the backbone random.
    base.vit = ViTModel.from_pretrained(vit[0], add_pooling_layer=False)
    theirs, images = PeftModel.from_pretrained(base, "adapter"), IMAGES[0][0]
    logits = theirs(pixel_values=images).logits
    assert logits.equal(result.model.eval()(pixel_values=images).logits)
    assert all(weight.any() for name, weight in theirs.named_parameters() if "lora_B" in name)
    backbone = (vit[0] / "model.safetensors").stat().st_size
    assert all(path.stat().st_size < backbone / 5 for path in (tmp_path / "run").rglob("*.safetensors"))
    assert_same_model(widefed.load(".").personal_model(1), result.personal_model(1))

    (tmp_path / "published").mkdir()
    for name in ("model.safetensors", "preprocessing.json"):
        shutil.copy(name, tmp_path / "published")
    expected = widefed.predict(result, images)
    assert widefed.predict(tmp_path / "published", images).equals(expected)
    moved = vit[0].rename(tmp_path / "moved")
    assert widefed.predict(".", images, model=f"hf:{moved}").equals(expected)


def test_another_pretrained_backbone_is_refused_everywhere(vit, tmp_path):
    folder = tmp_path / "sweep"
    widefed.sweep(
        **ADAPTED, model=f"hf:{vit[0]}", vary={"seed": [0, 1]}, rounds=1, out=folder, progress=False
    )
    assert len({result.summary["frozen_digest"] for result in widefed.load(folder).results}) == 1
    vit[1](seed=1)
    for call in (
        lambda: widefed.resume(folder, data=IMAGES, rounds=2),
        lambda: widefed.load(folder),
        lambda: widefed.predict(folder / "runs/001", IMAGES[0][0]),
    ):
        with pytest.raises(InputError, match=r"frozen weights differ.*another backbone"):
            call()


def test_lora_on_an_own_model_needs_that_model_again(tmp_path):
    pytest.importorskip("peft")
    result = run(**JOB, model=net(), lora="rank=2", out=tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_size < 10_000
    for given in (net(head=1), result.model):
        assert_same_model(widefed.load(tmp_path, model=given).model, result.model)
    with pytest.raises(InputError, match="frozen weights differ"):
        widefed.load(tmp_path, model=net(backbone=1))


def test_an_own_peft_model_resumes_with_a_new_head(tmp_path):
    peft = usable_peft()

    def wrapped(head):
        config = peft.LoraConfig(r=2, target_modules=["0"], modules_to_save=["2"])
        return seeded(lambda: peft.get_peft_model(net(head=head), config), head)

    run(**JOB, model=wrapped(0), out=tmp_path)
    resumed = widefed.resume(tmp_path, model=wrapped(1), data=DATA, rounds=2, progress=False)
    assert_same_run(tmp_path, run(**JOB, model=wrapped(0), rounds=2))
    inputs = DATA[0][0].float()
    assert peft.PeftModel.from_pretrained(net(), tmp_path / "adapter")(inputs).equal(resumed.model(inputs))


def test_no_adapter_is_written_that_would_lack_the_trained_head(tmp_path):
    peft = usable_peft()
    model = peft.get_peft_model(net(), peft.LoraConfig(r=2, target_modules=["0"]))
    model.base_model.model[2].requires_grad_()
    run(**JOB, model=model, out=tmp_path)
    assert not (tmp_path / "adapter").exists()


def test_an_augmentation_is_found_from_anywhere_but_never_in_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "noise.py").write_text("import torch\ndef add(x): return x + torch.randn_like(x)\n")
    run(**JOB, model="linear", augment="noise.py:add", out="run")
    monkeypatch.chdir(tmp_path / "run")
    widefed.resume(".", data=DATA, rounds=2, progress=False)
    shutil.move(tmp_path / "noise.py", ".")
    assert len(widefed.predict(".", DATA[0][0])) == 9
    config = tmp_path / "run" / "config.toml"
    config.write_text(config.read_text().replace("noise.py", "run/noise.py"))
    with pytest.raises(InputError, match="names code of its own"):
        widefed.run(".", data=DATA)
