"""Reading .npz, IDX, image folders and LEAF."""

import gzip
import json

import numpy as np
import pytest
import torch
from PIL import Image
from tables import federation_of

import widefed
from widefed import InputError

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(0, 256, (12, 5, 4), dtype=np.uint8)
WHOLE = {"clients": 1, "test_share": 0}


def pixels_of(federation):
    return ((federation.train.inputs + 1) * 127.5).round().byte().numpy()


def write_idx(path, array):
    content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def write_images(root, names):
    for name, pixels in zip(names, PIXELS, strict=False):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / name, "PNG")


def test_an_npz_with_clients_and_a_test_set(tmp_path):
    x, clients = 1000 + 50 * RNG.normal(size=(8, 2)), ["10", "9", "10", "9", "9", "9", "10", "9"]
    np.savez(
        tmp_path / "d.npz",
        **{"X_train": x[:6], "y_train": [0, 1, 3, 0, 1, 3], "client_train": clients[:6]},
        **{"X_test": x[6:], "y_test": [3, 0], "client_test": clients[6:]},
    )
    federation = federation_of(tmp_path / "d.npz")
    assert (federation.names, federation.source.class_names) == (["9", "10"], ["0", "1", "2", "3"])
    assert federation.own_test.labels().tolist() == [0, 3]
    np.testing.assert_allclose(federation.train.inputs, (x - x[:6].mean(0)) / x[:6].std(0))
    np.testing.assert_array_equal(federation_of(tmp_path / "d.npz", scale="none").train.inputs, x)


def test_a_folder_of_npz_files_has_one_for_each_client(tmp_path):
    for name, rows in (("b", 5), ("a", 10)):
        np.savez(tmp_path / name, x=RNG.normal(size=(rows, 3)), y=RNG.normal(size=rows))
    federation = federation_of(tmp_path)
    assert (federation.names, federation.train.sizes.tolist()) == (["a", "b"], [8, 4])
    assert federation.train.targets.is_floating_point()


def test_colour_images_get_their_channels_first(tmp_path):
    images = np.stack([PIXELS, PIXELS // 2, PIXELS // 3], -1)
    np.savez(tmp_path / "d.npz", images=images, labels=np.eye(2)[np.arange(12) % 2])
    federation = federation_of(tmp_path / "d.npz", **WHOLE)
    np.testing.assert_array_equal(pixels_of(federation), images.transpose(0, 3, 1, 2))
    assert federation.train.targets.tolist() == [0, 1] * 6


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": [1]}, "named x. It has 'a'"),
        ({"x": [[1], [2]]}, "no targets"),
        ({"x": [[1], [2]], "y": [0]}, r"inputs of shape \[2, 1\], but targets of \[1\]"),
        ({"x": np.array([{}, {}]), "y": [0, 1]}, "Cannot read .* as an .npz archive .*allow_pickle"),
        ({"x": [[1], [np.inf]], "y": [0, 1]}, "infinite"),
        ({"x": [[1], [2]], "y": [0, np.nan]}, "finite numbers"),
    ],
)
def test_a_bad_npz_gets_one_message(arrays, message, tmp_path):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(InputError, match=message):
        federation_of(tmp_path / "d.npz", **WHOLE)


def test_emnist_is_stored_transposed_and_its_letters_count_from_one(tmp_path):
    labels = (np.arange(12) % 3 + 1).astype(np.uint8)
    for split, rows in (("train", slice(9)), ("test", slice(9, 12))):
        write_idx(tmp_path / f"emnist-letters-{split}-images-idx3-ubyte.gz", PIXELS[rows].transpose(0, 2, 1))
        write_idx(tmp_path / f"emnist-letters-{split}-labels-idx1-ubyte", labels[rows])
    federation = federation_of(tmp_path, clients=2)
    np.testing.assert_array_equal(pixels_of(federation)[:, 0], PIXELS)
    assert (federation.source.class_names, federation.source.outputs) == (["1", "2", "3"], 3)
    assert federation.test.labels().tolist() == [0, 1, 2]
    write_idx(tmp_path / "emnist-digits-train-images-idx3-ubyte", PIXELS)
    with pytest.raises(InputError, match="several sets"):
        federation_of(tmp_path)


def test_mnist_by_its_path_is_mnist_by_its_name(mnist_folder):
    by_path, by_name = federation_of(mnist_folder), federation_of("mnist")
    assert torch.equal(by_path.test.take(by_path.test.rows)[1], by_name.test.targets)
    torch.testing.assert_close(
        (by_path.train.inputs[:99] + 1) / 2, by_name.train.inputs[:99] * 0.3081 + 0.1307
    )


def test_a_cut_off_idx_file_is_named(tmp_path):
    path = tmp_path / "train-images-idx3-ubyte"
    write_idx(path, PIXELS)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="length does not fit"):
        federation_of(path)


def test_hidden_folders_in_an_image_tree_are_not_classes(tmp_path):
    write_images(
        tmp_path, ["cat/1.png", "cat/2.PNG", "train/1.png", ".ipynb_checkpoints/1.png", "__MACOSX/cat/1.png"]
    )
    for stray in ("cat/._1.png", "cat/Thumbs.db", "about.json"):
        (tmp_path / stray).write_text("no image")
    federation = federation_of(tmp_path, **WHOLE)
    assert federation.source.class_names == ["cat", "train"]
    np.testing.assert_array_equal(pixels_of(federation)[:, 0], PIXELS[:3])


def test_an_image_tree_with_clients_and_a_test_set(tmp_path):
    names = ["train/p/cat/1", "train/p/dog/1", "train/q/emu/1", "test/q/dog/1", "test/r/ant/1"]
    write_images(tmp_path, [f"{name}.png" for name in names])
    federation = federation_of(tmp_path)
    assert (federation.names, federation.source.class_names) == (["p", "q"], ["ant", "cat", "dog", "emu"])
    assert (federation.own_test.sizes.tolist(), federation.test.labels().tolist()) == ([0, 1], [2, 0])


def test_images_of_any_size_and_depth_become_one_shape(tmp_path):
    images = {
        "a/deep.png": Image.fromarray(np.full((9, 7), 100 << 8, np.uint16)),
        "a/red.bmp": Image.new("RGB", (200, 100), (200, 0, 0)),
        "b/clear.png": Image.new("RGBA", (3, 3), (0, 0, 0, 0)),
    }
    for name, image in images.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        image.save(tmp_path / name)
    pixels = pixels_of(federation_of(tmp_path, **WHOLE, image_size=8))
    assert pixels.shape == (3, 3, 8, 8)
    assert pixels[:, :, 4, 4].tolist() == [[100, 100, 100], [200, 0, 0], [255, 255, 255]]
    (tmp_path / "b/cut.png").write_bytes((tmp_path / "a/deep.png").read_bytes()[:20])
    with pytest.raises(InputError, match=r"cut\.png as an image"):
        federation_of(tmp_path)


def test_sixteen_bit_images_keep_their_values(tmp_path):
    for name, pixels in zip("ab", PIXELS, strict=False):
        (tmp_path / name).mkdir()
        Image.fromarray(pixels.astype(np.uint16)).save(tmp_path / name / "1.png")
    expected = (PIXELS[:2] - PIXELS[:2].mean()) / PIXELS[:2].std()
    np.testing.assert_allclose(federation_of(tmp_path, **WHOLE).train.inputs[:, 0], expected, atol=1e-6)


def test_several_targets_are_each_scaled_and_scored_in_their_own_units(tmp_path):
    x = RNG.normal(size=(200, 2))
    y = x * [1, 1000] + [0, 1e4]
    np.savez(tmp_path / "d.npz", xtrain=x, ytrain=y, xtest=x, ytest=y, extra=[1])
    result = widefed.run(data=tmp_path / "d.npz", model="linear", rounds=20, dtype="float64", progress=False)
    errors = widefed.predict(result, x).to_numpy() - y
    assert (errors.std(0) < 0.05 * y.std(0)).all()
    assert result.summary["test_loss"] == pytest.approx(np.square(errors).mean())
    assert "Not read: 'extra'." in result.summary["data_notes"]


def write_leaf(path, users):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"users": list(users), "user_data": users}))


def test_leaf_users_are_matched_by_name_across_files(tmp_path):
    def held(*labels):
        return {"x": [[label / 9] * 784 for label in labels], "y": list(labels)}

    write_leaf(tmp_path / "train/0.json", {"f2": held(0, 1), "f1": held(2)})
    write_leaf(tmp_path / "train/1.json", {"f3": held(1, 1, 2), "f4": held()})
    write_leaf(tmp_path / "test/0.json", {"f3": held(0), "f1": held(1, 2)})
    federation = federation_of(tmp_path)
    assert (federation.names, federation.train.sizes.tolist()) == (["f1", "f2", "f3"], [1, 2, 3])
    assert (federation.own_test.sizes.tolist(), federation.own_test.labels().tolist()) == (
        [2, 0, 1],
        [1, 2, 0],
    )
    assert federation.train.inputs.shape[1:] == (1, 28, 28)


def test_leafs_text_reaches_an_embedding_as_numbers(tmp_path):
    text = "abcabd" * 20
    starts = range(len(text) - 4)
    held = {"x": [text[at : at + 4] for at in starts], "y": [text[at + 4] for at in starts]}
    write_leaf(tmp_path / "d.json", {"first": held, "second": held})
    net = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Flatten(), torch.nn.Linear(16, 4))
    result = widefed.run(data=tmp_path / "d.json", model=net, rounds=8, lr=0.5, progress=False)
    assert (result.summary["test_accuracy"], result.summary["executor"]) == (1, "batched")
    assert widefed.predict(result, np.array(["bcab", "bdab"]))["prediction"].tolist() == ["d", "c"]
