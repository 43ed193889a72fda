"""Threads, blocks and shortcuts for large inputs change neither a result nor a message."""

import csv

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import ExifTags, Image
from tables import COLUMNS, federation_of, from_text, patients

from widefed.data import compact, threads
from widefed.data.files.images import PixelFormat, decode_images
from widefed.data.reading import ReadOptions
from widefed.data.tables import delimited, encoding
from widefed.errors import InputError


@pytest.fixture(autouse=True)
def in_small_pieces(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(threads, "MIN_VALUES", 0)
    monkeypatch.setattr(delimited, "BLOCK_SIZE", 1000)
    monkeypatch.setattr(encoding, "BLOCK_CELLS", 0)
    monkeypatch.setattr(encoding, "MIN_BLOCK_ROWS", 7)


@pytest.mark.parametrize("max_runs", [0, 8])
@pytest.mark.parametrize("largest", [0, 1 << 20])
@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}])
def test_a_table_in_many_blocks_is_scaled_as_a_whole(options, largest, max_runs, tmp_path, monkeypatch):
    monkeypatch.setattr(compact, "LARGEST_DECODED_BYTES", largest)
    monkeypatch.setattr(encoding, "MAX_RUNS", max_runs)
    towns = np.random.default_rng(1).integers(20, size=300)
    frame = patients(300).assign(blood=[f"{each:03}" for each in towns]).drop(columns="seen")
    frame.to_csv(tmp_path / "t.csv", index=False, **options)
    inputs = federation_of(tmp_path / "t.csv", **COLUMNS, test_share=0).train.inputs
    assert isinstance(inputs, torch.Tensor) == bool(largest)

    numbers = frame[["age", "dose", "smoker"]].astype(float)
    age, dose, smoker = ((numbers - numbers.mean()) / numbers.std(ddof=0)).fillna(0).to_numpy().T
    gap, one_hot = frame["dose"].isna(), np.eye(20)[towns]
    expected = np.column_stack([age, dose, gap - gap.mean(), one_hot - one_hot.mean(0), smoker])
    np.testing.assert_allclose(inputs[:], expected, atol=1e-12)
    out = torch.full((3, expected.shape[1]), torch.nan, dtype=torch.float64)
    compact.select_into(inputs, torch.tensor([299, 0, 299]), out)
    np.testing.assert_allclose(out, expected[[299, 0, 299]], atol=1e-12)


def test_the_message_is_about_the_first_bad_column(tmp_path):
    rows = [f"{row / 7},{row / 3},{row % 2}" for row in range(6000)]
    rows[3], rows[5900] = "0.5,oops,1", "n.d.,0.5,0"
    with pytest.raises(InputError, match=r"'a' holds numbers, but row 5,902 of .* has 'n\.d\.'"):
        from_text(tmp_path, "\n".join(["a,b,y", *rows]))


def test_images_keep_their_order_and_are_turned_upright(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(9, 4, 6, 3), dtype=np.uint8)
    files = [tmp_path / f"{number}.png" for number in range(len(pixels))]
    exif = Image.Exif()
    for number, (image, file) in enumerate(zip(pixels, files, strict=True)):
        exif[ExifTags.Base.Orientation] = 6 if number % 2 else 1
        Image.fromarray(np.rot90(image, number % 2)).save(file, exif=exif)
    assert np.array_equal(decode_images(files, PixelFormat(3, 4, 6, False)), pixels.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("suffix", ["csv", "csv.gz"])
def test_a_file_cut_into_blocks_has_the_cells_that_were_written(ending, suffix, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / f"t.{suffix}"
    # A cut inside the quotes of a multiline cell leaves lines that look like rows.
    plain, multiline = ["007", "\ufeffa", 'a "b"', "c,d", "é"], ["x\ny,z", "x\n"]
    for share in (0, 0, 0.01, 0.02, 0.05, 0.1, 0.5):
        cells = rng.choice(plain, (500, 2)).astype(object)
        cells[:, 1] = np.where(rng.random(500) < share, rng.choice(multiline, 500), cells[:, 1])
        frame = pd.DataFrame(cells, columns=["a", "b"])
        frame.to_csv(path, index=False, lineterminator=ending, quoting=csv.QUOTE_ALL if share else 0)
        table = delimited.read_delimited(path, ["a"], ReadOptions(tokeniser=object))
        assert {name: each.to_pylist() for name, each in table.columns.items()} == frame.to_dict("list")
        assert table.line_of.tolist() == list(range(2, 502))
