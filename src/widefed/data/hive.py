"""A table that is stored in folders named for a column's values, as in site=a/part-0.parquet."""

from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from widefed.data.files.bundle import visible
from widefed.data.tables.table import tidy

# The folder of the rows that have no value.
NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
DEEPEST = 8


def partitioned_files(folder: Path, depth: int = DEEPEST) -> Iterator[tuple[Path, dict[str, str]]]:
    """Each file under such folders, with the values that they give it. Names from _ on are a writer's own."""
    for entry in visible(folder) if depth else ():
        key, equals, value = entry.name.partition("=")
        if key and equals and entry.is_dir():
            own = {tidy(unquote(key)): "" if value == NO_VALUE else unquote(value)}
            yield from (
                (file, own) for file in visible(entry) if file.is_file() and not file.name.startswith("_")
            )
            yield from ((file, own | values) for file, values in partitioned_files(entry, depth - 1))
