"""The JSON of the LEAF benchmarks: {"users": [...], "user_data": {user: {"x": [...], "y": [...]}}}."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from widefed.data.files.bundle import Bundle, reading_as, require_array
from widefed.data.reading import require_size
from widefed.errors import InputError

# Parsed, a file takes several times its size.
MOST_BYTES = 1_000_000_000
FEMNIST_SHAPE = 1, 28, 28


def read_leaf(path: Path) -> list[Bundle]:
    require_size(path.stat().st_size, path, MOST_BYTES, "Split it into several files in one folder.")
    with reading_as("JSON", path):
        content = json.loads(path.read_bytes())
    users = content.get("user_data") if isinstance(content, dict) else None
    if not isinstance(users, dict):
        raise InputError(
            f'{path} is not in LEAF\'s form: it has no "user_data" with an entry for each client.'
        )
    bundles = []
    for user, held in users.items():
        if not isinstance(held, dict) or not isinstance(held.get("x"), list):
            raise InputError(f'In {path}, the client {user!r} has no list "x".')
        if held["x"]:
            inputs = _array(held["x"], path, user)
            require_array(inputs.shape, inputs.itemsize, f"x of {user!r} in {path}")
            if inputs.shape[1:] == (np.prod(FEMNIST_SHAPE),) and inputs.dtype.kind != "U":
                inputs = inputs.reshape(-1, *FEMNIST_SHAPE).astype(np.float32)
            targets = _array(held["y"], path, user) if "y" in held else None
            bundles.append(Bundle(path, inputs, targets, np.full(len(inputs), user)))
    return bundles


def _array(values: Any, path: Path, user: str) -> NDArray[Any]:
    try:
        return np.array(values)
    except ValueError:
        raise InputError(f"In {path}, the examples of client {user!r} differ in length.") from None
