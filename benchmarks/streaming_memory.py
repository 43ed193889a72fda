"""The peak memory of a run on data several times larger than the memory that widefed is told it has.

    python benchmarks/streaming_memory.py dataset    # or random-dataset, memmap, npz, images, hugging-face

The run partitions by label, trains, evaluates on every row, writes a checkpoint, and is then resumed.
"""

import argparse
import resource
import tempfile
import threading
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Dataset

import widefed
from widefed import memory

SIDE, CLASSES, GB = 128, 4, 10**9
SHAPE = 3, SIDE, SIDE
ROW_BYTES = 4 * 3 * SIDE * SIDE


class Generated(Dataset):
    def __init__(self, rows, is_random):
        self.rows, self.is_random = rows, is_random

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        noise = torch.rand(()).item() if self.is_random else 0.0
        return torch.full(SHAPE, index % CLASSES + noise), index % CLASSES


def make_data(kind, rows, folder):
    """The settings that name the data. Image files are small, and are enlarged as they are read."""
    labels = np.arange(rows) % CLASSES
    if kind.endswith("dataset"):
        return {"data": Generated(rows, kind == "random-dataset")}
    if kind == "memmap":
        return {"data": (np.memmap(folder / "x", np.float32, "w+", shape=(rows, *SHAPE)), labels)}
    if kind == "npz":
        np.savez(folder / "rows.npz", x=np.broadcast_to(np.float32(1), (rows, *SHAPE)), y=labels)
        return {"data": folder / "rows.npz", "scale": "none"}
    files = [folder / "images" / str(label) / f"{row}.png" for row, label in enumerate(labels)]
    for file, label in zip(files, labels, strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (60 * int(label), 0, 0)).save(file)
    if kind == "images":
        return {"data": folder / "images", "image_size": SIDE}
    import datasets

    table = datasets.Dataset.from_dict({"image": list(map(str, files)), "label": labels})
    table.cast_column("image", datasets.Image()).save_to_disk(folder / "arrow")
    return {"data": datasets.load_from_disk(folder / "arrow"), "image_size": SIDE}


def limit_memory(limit, folder):
    """Show widefed the files of a container with this limit."""
    (folder / "own").write_text("0::/\n")
    (folder / "memory.max").write_text(f"{limit}\n")
    memory.OWN_CGROUPS, memory.CGROUP_ROOT = folder / "own", folder


def watch_private_memory(samples, stop):
    """Pages of mapped files are left out, since the system takes those back whenever it needs them."""
    process = psutil.Process()
    while not stop.wait(0.01):
        used = process.memory_info()
        samples.append(used.rss - used.shared)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "kind", choices=["dataset", "random-dataset", "memmap", "npz", "images", "hugging-face"]
    )
    parser.add_argument("--data-gb", type=float, default=4.2, help="the inputs' size as float32")
    parser.add_argument("--limit-gb", type=float, default=1)
    parser.add_argument("--executor", default="auto")
    options = parser.parse_args()
    rows = int(options.data_gb * GB) // ROW_BYTES
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = make_data(options.kind, rows, folder)
        limit_memory(int(options.limit_gb * GB), folder)
        samples, stop = [], threading.Event()
        threading.Thread(target=watch_private_memory, args=(samples, stop), daemon=True).start()
        model = nn.Sequential(nn.MaxPool2d(1, SIDE // 4), nn.Flatten(), nn.Linear(48, CLASSES))
        job = {"partition": "dirichlet", "local_steps": 5, "executor": options.executor, "device": "cpu"}
        widefed.run(**data, **job, model=model, rounds=1, out=folder / "run", progress=False)
        objects = {} if isinstance(data["data"], Path) else {"data": data["data"]}
        result = widefed.resume(folder / "run", rounds=2, model=model, progress=False, **objects)
        stop.set()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"{options.kind}: {rows * ROW_BYTES / GB:.1f} GB of inputs, a limit of {options.limit_gb:g} GB, "
        f"{result.summary['executor']} executor. Peak: {max(samples) / GB:.2f} GB private, "
        f"{resident / GB:.2f} GB with mapped files."
    )


if __name__ == "__main__":
    main()
