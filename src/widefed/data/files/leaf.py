"""The JSON of the LEAF benchmarks: {"users": [...], "user_data": {user: {"x": [...], "y": [...]}}}."""

import json
from pathlib import Path

import numpy as np

from widefed.data.files.array_set import ArraySet, require_array
from widefed.data.reading import reading_as, require_size
from widefed.errors import InputError

# Once parsed, a file takes several times its size.
MAX_BYTES = 1_000_000_000
FEMNIST_SHAPE = 1, 28, 28


def read_leaf(path: Path) -> list[ArraySet]:
    require_size(path.stat().st_size, path, MAX_BYTES, "Split it into several files in one folder.")
    with reading_as("JSON", path):
        content = json.loads(path.read_bytes())
    users = content.get("user_data") if isinstance(content, dict) else None
    if not isinstance(users, dict):
        raise InputError(f'{path} is not in LEAF\'s format, which has "user_data" with an entry per client.')
    sets = []
    for user, examples in users.items():
        if not isinstance(examples, dict) or not isinstance(examples.get("x"), list):
            raise InputError(f'In {path}, the client {user!r} has no list "x".')
        if not examples["x"]:
            continue
        try:
            inputs = np.array(examples["x"])
            targets = np.array(examples["y"]) if "y" in examples else None
        except ValueError:
            raise InputError(f"In {path}, the examples of client {user!r} differ in length.") from None
        require_array(inputs.shape, inputs.itemsize, f"x of {user!r} in {path}")
        if inputs.shape[1:] == (np.prod(FEMNIST_SHAPE),) and inputs.dtype.kind != "U":
            inputs = inputs.reshape(-1, *FEMNIST_SHAPE).astype(np.float32)
        sets.append(ArraySet(path, inputs, targets, np.full(len(inputs), user)))
    return sets
