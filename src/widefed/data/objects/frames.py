"""Hugging Face Datasets of plain columns or raw text as DataFrames, which are then read as any table is."""

from collections.abc import Collection, Sequence

import pandas as pd
import pyarrow as pa

from widefed.data.objects.arrow import ArrowColumns, kinds_of
from widefed.data.objects.hugging_face import as_names, class_names_of
from widefed.data.objects.parts import Part


def as_frame(
    parts: Sequence[Part], names: Collection[str], target: str | None = None, client_column: str | None = None
) -> pd.DataFrame:
    """The parts' rows, with those of `names` that they have. Each part's client goes in `client_column`.

    A ClassLabel other than the target is given by its names.
    """
    frames = []
    for part in parts:
        dataset, kinds = part.examples, kinds_of(part.examples)
        own = [name for name in kinds if name in names and kinds[name] in ("number", "text")]
        if not len(dataset):
            continue
        table = ArrowColumns(dataset, own, part.owner).whole()
        columns = {name: table[name] for name in own}
        for name in own:
            if name != target and (classes := class_names_of(dataset, name)):
                columns[name] = as_names(columns[name], classes).dictionary_encode()
        frame = pa.table(columns).to_pandas()
        frames.append(frame.assign(**{client_column: part.client}) if client_column else frame)
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=list(names))
