"""hf: and timm: models, built tiny in a folder, against the libraries used directly."""

import json
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import assert_agrees_with_reference, assert_same_model, run, seeded, usable_peft
from PIL import Image
from torch.nn import functional as F

import widefed
from widefed.errors import InputError
from widefed.models.head import head_names
from widefed.setup import factory
from widefed.setup.factory import Factory

transformers, peft, timm = map(pytest.importorskip, ("transformers", "peft", "timm"))
pytestmark = pytest.mark.usefixtures("without_reports")

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
MEAN, DEVIATION = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
MASK = (torch.arange(5) < torch.tensor([5, 2, 3, 4, 5, 1])[:, None]).long()
TEXTS = {"input_ids": (1 + torch.arange(30).view(6, 5) % 11) * MASK, "attention_mask": MASK}
LABELS = torch.arange(6) % 3
PIXELS = seeded(lambda: torch.randint(256, (6, 3, 8, 8), dtype=torch.uint8))
ONE_STEP = {"batch_size": "full", "executor": "reference", "optimizer": "sgd", "lr": 0.5}


def saved(folders, build):
    folder = folders.mktemp("model")
    seeded(build).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """It has no pooler, as a model that was trained on masked words."""
    config = transformers.BertConfig(vocab_size=12, **SIZES, **NO_DROPOUT)
    return saved(tmp_path_factory, lambda: transformers.BertModel(config, add_pooling_layer=False))


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_labels=3, **SIZES, **NO_DROPOUT)
    folder = saved(tmp_path_factory, lambda: transformers.ViTForImageClassification(config))
    size = {"height": 8, "width": 8}
    transformers.ViTImageProcessor(size=size, image_mean=MEAN, image_std=DEVIATION).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    folder, arguments = tmp_path_factory.mktemp("timm"), {"channels": (4, 4, 4, 4)}
    trained_on = {"mean": MEAN, "std": DEVIATION, "input_size": (3, 40, 40)}
    model = seeded(lambda: timm.create_model("test_resnet", pretrained_cfg_overlay=trained_on, **arguments))
    config = {"architecture": "test_resnet", "model_args": arguments, "pretrained_cfg": model.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    return folder


def trained_names(model):
    return {name for name, each in model.named_parameters() if each.requires_grad}


def test_a_text_model_takes_the_step_that_transformers_own_loss_gives(bert, capfd):
    settings = {"model": f"hf:{bert}", "data": [(TEXTS, LABELS)], **ONE_STEP}
    expected, result = run(**settings | {"lr": 0}).model, run(**settings)
    assert capfd.readouterr() == ("", "")
    assert type(result.model) is transformers.BertForSequenceClassification
    for name, weight in safetensors.torch.load_file(bert / "model.safetensors").items():
        assert expected.bert.get_parameter(name).equal(weight)
    expected(**TEXTS, labels=LABELS).loss.backward()
    torch.optim.SGD(expected.parameters(), ONE_STEP["lr"]).step()
    assert_same_model(result.model, expected, 1e-6)


def test_regression_gets_one_output_and_pretrained_defaults(bert):
    settings = {"model": f"hf:{bert}", "data": [(TEXTS, LABELS.float())], "executor": "reference"}
    result = run(**settings)
    assert result.model(**TEXTS).logits.shape == (6, 1)
    assert (result.settings["optimizer"].partition(":")[0], result.settings["lr"]) == ("adamw", 5e-5)
    assert run(**settings, freeze="backbone").settings["lr"] == 1e-3
    assert run(**settings, algorithm="fednova").settings["optimizer"].startswith("sgd")


def test_layers_without_pretrained_weights_belong_to_the_head(bert):
    model = Factory({}).model(f"hf:{bert}", (5,), 3, freeze="backbone")
    assert head_names(model) == ["bert.pooler.dense", "classifier"]
    assert {name.rpartition(".")[0] for name in trained_names(model)} == {"bert.pooler.dense", "classifier"}


def test_peft_loads_the_adapters_and_head_that_lora_trained(bert, tmp_path):
    result = run(model=f"hf:{bert}", data=[(TEXTS, LABELS)], lora="rank=2", local_steps=3, **ONE_STEP)
    adapted = {name.split(".")[-4] for name in trained_names(result.model) if "lora_" in name}
    assert adapted == {"query", "value"}
    result.model.save_pretrained(tmp_path)
    loaded = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path, num_labels=3)
    torch.testing.assert_close(loaded(**TEXTS).logits, result.model(**TEXTS).logits)


def test_a_users_own_peft_model_trains_as_it_is(bert):
    base = transformers.AutoModelForSequenceClassification.from_pretrained(bert, num_labels=3)
    model = usable_peft().get_peft_model(base, peft.LoraConfig(r=2, task_type="SEQ_CLS"))
    result = run(model=model, data=[(TEXTS, LABELS)], **ONE_STEP)
    model(**TEXTS, labels=LABELS).loss.backward()
    torch.optim.SGD(model.parameters(), ONE_STEP["lr"]).step()
    assert_same_model(result.model, model, 1e-6)
    with pytest.raises(InputError, match="adapters of its own"):
        run(model=model, data=[(TEXTS, LABELS)], lora="rank=2")


def test_a_decoder_without_a_padding_token_reads_the_last_real_one(tmp_path_factory):
    config = transformers.GPT2Config(
        vocab_size=12, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    folder = saved(tmp_path_factory, lambda: transformers.GPT2Model(config))
    model = run(model=f"hf:{folder}", data=[(TEXTS, LABELS)], lora="rank=2", **ONE_STEP).model
    torch.testing.assert_close(model(**TEXTS).logits[1], model(TEXTS["input_ids"][1:2, :2]).logits[0])


def test_a_sweep_reads_the_weights_once_and_draws_each_seeds_head(bert, monkeypatch):
    names, load = [], factory.load_pretrained
    monkeypatch.setattr(factory, "load_pretrained", lambda name: names.append(name) or load(name))
    settings = {"model": f"hf:{bert}", "data": [(TEXTS, LABELS)], "lora": "rank=2", "rounds": 1, **ONE_STEP}
    first, second = widefed.sweep(**settings, vary={"seed": [0, 1]}, device="cpu", progress=False).results
    assert len(names) == 1
    assert_same_model(second.model, run(**settings, seed=1).model)
    assert not first.model.classifier.weight.equal(second.model.classifier.weight)


def test_models_share_frozen_weights_and_no_trained_ones(bert):
    source = Factory({})
    first, second = (source.model(f"hf:{bert}", (5,), 3, freeze="bert.embeddings") for _ in range(2))
    for ours, theirs in zip(first.parameters(), second.parameters(), strict=True):
        assert (ours.data_ptr() == theirs.data_ptr()) != ours.requires_grad


def test_a_head_of_the_right_size_is_still_new(vit):
    model = Factory({}).model(f"hf:{vit}", (3, 8, 8), 3)
    assert not model.classifier.weight.equal(type(model).from_pretrained(vit).classifier.weight)


def images_seen(model, layer, inputs):
    seen = []
    model.get_submodule(layer).register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model(inputs)
    return seen[0]


@pytest.mark.parametrize("inputs", [PIXELS, PIXELS / 255, PIXELS.float()], ids=["bytes", "to 1", "to 255"])
def test_a_vision_model_gets_what_its_image_processor_gives(vit, inputs):
    model = run(model=f"hf:{vit}", data=[(inputs, LABELS)], **ONE_STEP).model
    expected = transformers.AutoImageProcessor.from_pretrained(vit)(PIXELS, return_tensors="pt").pixel_values
    torch.testing.assert_close(images_seen(model, "vit", inputs), expected)
    torch.testing.assert_close(model(pixel_values=expected).logits, model(inputs).logits)


def test_a_transformer_takes_another_side(vit):
    model = run(model=f"hf:{vit}", data=[(PIXELS, LABELS)], image_size=12, **ONE_STEP).model
    assert images_seen(model, "vit", PIXELS).shape == (6, 3, 12, 12)


def test_grey_standardised_digits_reach_timm_as_it_was_trained(resnet, tmp_path):
    from sklearn.datasets import load_digits

    settings = {"image_size": 16, "clients": 100, "per_round": 1, "out": tmp_path / "run"}
    result = run(model=f"timm:{resnet}", freeze="backbone", **settings, **ONE_STEP)
    grey = torch.tensor(load_digits().images[:4, None] / 16, dtype=torch.float32)
    mean, deviation = (torch.tensor(each)[:, None, None] for each in (MEAN, DEVIATION))
    expected = (F.interpolate(grey, 16, mode="bilinear") - mean) / deviation
    for model in (result.model, widefed.load(tmp_path / "run").model):
        torch.testing.assert_close(images_seen(model, "conv1", (grey - 0.3052) / 0.3763), expected)
        assert trained_names(model) == {"fc.weight", "fc.bias"}
        for name, weight in safetensors.torch.load_file(resnet / "model.safetensors").items():
            assert name.startswith("fc.") or model.state_dict()[name].equal(weight)


def test_lora_on_images_stacks_and_resumes(resnet, tmp_path, level):
    data = [(PIXELS[:4] / 255, LABELS[:4]), (PIXELS[2:] / 255, LABELS[2:])]
    settings = {"model": f"timm:{resnet}", "data": data, "lora": "rank=1,targets=conv1", "image_size": 12}
    straight = assert_agrees_with_reference(**settings, rounds=2)
    run(**settings, dtype="float64", out=tmp_path / "run")
    assert_same_model(
        widefed.resume(tmp_path / "run", data=data, rounds=2, progress=False).model, straight.model
    )


def test_large_images_in_a_folder_are_read_at_the_models_side(resnet, tmp_path):
    for number in range(10):
        (tmp_path / str(number % 2)).mkdir(exist_ok=True)
        Image.fromarray(np.full((70, 90, 3), number, np.uint8)).save(tmp_path / f"{number % 2}/{number}.png")
    result = run(model=f"timm:{resnet}", data=tmp_path, clients=1, lora="rank=1", **ONE_STEP)
    assert result.preprocessing.inputs.shape == (3, 40, 40)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no config.json"),
        ({"config.json": "{}", "pytorch_model.bin": ""}, "pickles"),
        ({"config.json": "{", "model.safetensors": ""}, "Cannot load the model"),
        ({"config.json": '{"model_type": "bert"}', "model.safetensors": "cut"}, "Cannot load the model"),
        ({"config.json": '{"model_type": "own"}', "model.safetensors": ""}, "never run"),
        ({"config.json": '{"model_type": "wav2vec2"}', "model.safetensors": ""}, "no classifier of texts"),
    ],
)
def test_a_bad_folder_is_refused_before_the_data_are_read(files, message, tmp_path):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        run(model=f"hf:{tmp_path}", data="absent.csv")


def test_other_refusals(bert, vit, resnet, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_bytes((bert / "config.json").read_bytes())
    (tmp_path / "model.safetensors").write_bytes((vit / "model.safetensors").read_bytes())
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for model, data, message in [
        (f"hf:{tmp_path}", "absent.csv", "do not fit its config.json"),
        (f"hf:{resnet}", "absent.csv", "Write timm: in place"),
        (f"timm:{bert}", "absent.csv", "write hf: in place"),
        ("hf:", "absent.csv", "Name the model"),
        ("hf:./no/such/folder", "absent.csv", "neither a folder nor"),
        ("hf:nobody/nothing", "absent.csv", "Check the name and the network"),
        ("timm:resnet18.a1_in1kk", "absent.csv", "Did you mean 'resnet18.a1_in1k'"),
        (f"hf:{bert}", [(PIXELS / 255, LABELS)], "reads texts"),
        (f"timm:{resnet}", [(PIXELS[:, :2] / 255, LABELS)], "1 or 3 channels"),
    ]:
        with pytest.raises(InputError, match=message):
            run(model=model, data=data)
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match="needs timm, which is not installed"):
        run(model=f"timm:{resnet}")


@pytest.mark.parametrize("form", ["as the inputs", "shifted", "own loss"])
def test_a_causal_language_model_learns_and_is_scored_on_the_next_token(form):
    dropouts = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=12, n_embd=8, n_layer=1, n_head=2, n_positions=5, **dropouts)
    model, labels = (
        seeded(lambda: transformers.GPT2LMHeadModel(config)),
        TEXTS["input_ids"].where(MASK > 0, -100),
    )
    given = (TEXTS, F.pad(labels[:, 1:], (0, 1), value=-100) if form == "shifted" else labels)
    own = {"loss": lambda out, y: F.cross_entropy(out.logits[:, :-1].flatten(0, 1), y[:, 1:].flatten())}
    result = run(
        model=model,
        data=[given],
        test=given,
        metrics="perplexity",
        **ONE_STEP,
        **(own if form == "own loss" else {}),
    )
    before, after = (each.eval()(**TEXTS, labels=labels).loss for each in (model, result.model))
    assert result.metrics["train_loss"][0] == pytest.approx(before.item(), rel=1e-5)
    assert result.summary["test_perplexity"] == pytest.approx(after.exp().item(), rel=1e-5)


def test_runs_of_a_sweep_keep_their_own_frozen_new_layers_and_adapters(bert):
    job = {"model": f"hf:{bert}", "data": [(TEXTS, LABELS)], "test": (TEXTS, LABELS), "rounds": 1, **ONE_STEP}
    swept = widefed.sweep(**job, freeze="bert", vary={"seed": [0, 1]}, progress=False).results[1]
    assert swept.summary["test_loss"] == run(**job, freeze="bert", seed=1).summary["test_loss"]
    ranks = widefed.sweep(**job, lora="alpha=3", vary={"lora.rank": [1, 2]}, progress=False).results
    assert [each.settings["lora"][:16] for each in ranks] == ["rank=1,alpha=3.0", "rank=2,alpha=3.0"]
