"""Shakespeare's plays by role. A row is 80 characters that a role speaks, and its target is the next."""

import itertools
import re
import string
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from widefed.data.download import OnDownload, Published
from widefed.data.federation import Source, offsets_of
from widefed.data.preprocessing import ArrayInputs
from widefed.data.reading import ReadOptions
from widefed.data.sets.base import NamedSet, data_folder, identified, labelled_source
from widefed.data.sets.tff import import_h5py, read_clients
from widefed.data.windows import WINDOW, Windows
from widefed.errors import InputError

# It is fixed, so that a model fits every edition and reveals nothing of the text.
ALPHABET = "".join(sorted(" !\"$&'(),-.:;>?[]}" + string.digits + string.ascii_letters))
# Spaces, and whatever else the alphabet lacks.
GAP = re.compile(f"[^{re.escape(ALPHABET.strip())}]+")
NUMBERS = bytes.maketrans(ALPHABET.encode(), bytes(range(1, len(ALPHABET) + 1)))
SPEECHES_TABLE = "speeches.csv"
TEST_SHARE = 0.2


@dataclass(frozen=True, kw_only=True)
class Shakespeare(NamedSet):
    natural_by_default = True

    archive: Published

    def source(self, natural: bool, dtype: torch.dtype, report: OnDownload) -> Source:
        import_h5py(self.name)
        folder = data_folder(self.name)
        tables = [path for name in ("", ".gz") if (path := folder / (SPEECHES_TABLE + name)).is_file()]
        path = tables[0] if tables else self.archive.verified(folder, report)
        speeches = defaultdict(list)
        for role, speech in _table_speeches(path) if tables else _archive_speeches(path):
            speeches[role].append(speech)
        texts = {role: GAP.sub(" ", " ".join(speeches[role])).strip() for role in sorted(speeches)}
        texts = {role: text for role, text in texts.items() if len(text) > WINDOW}
        train, test = _windows(list(texts.values())).ends_held_out(TEST_SHARE) if texts else (None, None)
        if not (train and test):
            raise InputError(f"No role in {path} speaks enough to train and test on. Give it whole plays.")
        source = labelled_source(train, test, ArrayInputs(shape=(WINDOW,), alphabet=ALPHABET), ALPHABET)
        short = len(speeches) - len(texts)
        note = (
            f"Read {sum(map(len, texts.values())):,} characters of {len(texts):,} roles from {path.name}. "
            f"Roles of up to {WINDOW} characters are left out: {short:,} here."
        )
        source = replace(source, notes=[note])
        return replace(source, train=train, own_test=test, names=list(texts)) if natural else source


def _windows(texts: list[str]) -> Windows:
    """A holder for each text. No window reaches from one into the next."""
    numbers = np.frombuffer("".join(texts).encode().translate(NUMBERS), np.uint8).copy()
    pool, bounds = Windows.of(numbers), offsets_of([len(text) for text in texts])
    rows = [np.arange(first, end - WINDOW) for first, end in itertools.pairwise(bounds)]
    return replace(pool, inputs=identified(pool.inputs, numbers)).regroup(rows)


def _archive_speeches(path: Path) -> Iterator[tuple[str, str]]:
    """A role's test lines follow its training lines."""
    parts = {(is_test, role): arrays["snippets"][()] for role, is_test, arrays in read_clients(path)}
    return ((key[1], snippet.decode(errors="replace")) for key in sorted(parts) for snippet in parts[key])


def _table_speeches(path: Path) -> Iterator[tuple[str, str]]:
    from widefed.data.tables.formats import open_table  # Its libraries are slow to import.
    from widefed.data.tables.text_column import TextColumn

    table = open_table(path, ["role", "text"], ReadOptions())
    if not (role_column := table.find("role")) or not (text_column := table.find("text")):
        raise InputError(f"{path} needs the columns role and text, with a row for each speech.")
    roles, texts = (TextColumn.of(table.columns[name]) for name in (role_column, text_column))
    if (blank := roles.among([""])[roles.codes]).any():
        raise InputError(f"The role is empty in {table.where_first(blank)}.")
    return zip(
        roles.distinct.take(roles.codes).to_pylist(),
        texts.distinct.take(texts.codes).to_pylist(),
        strict=True,
    )
