"""Four hospitals' tables: the heart data where they are at hand, and otherwise generated ones."""

import os
from pathlib import Path

import numpy as np
import pandas as pd


def generated():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"hospital": rng.choice(["East", "North", "South", "West"], 240, p=[0.4, 0.3, 0.2, 0.1])}
    )
    table["age"] = (rng.normal(55, 9, 240) + 8 * (table["hospital"] == "East")).round(1)
    table["chol"] = rng.normal(230, 40, 240).round(1)
    table["pain"] = rng.choice(["none", "mild", "sharp", ""], 240)
    table["disease"] = np.where(table["age"] + rng.normal(0, 6, 240) > 57, "yes", "no")
    # One site has a single class, no cholesterol at all, and a category of its own.
    table.loc[table["hospital"] == "West", ["disease", "chol", "pain"]] = "yes", np.nan, "dull"
    return table


def hospitals():
    path = Path(os.environ.get("WIDEFED_DATA", "nowhere")) / "heart/heart.csv"
    return pd.read_csv(path, dtype=str) if path.exists() else generated()


def write(table, folder):
    """The settings for the whole table, and each site's own file."""
    table.to_csv(folder / "all.csv", index=False)
    files = {site: folder / f"{site}.csv" for site in sorted(set(table["hospital"]))}
    for position, (site, path) in enumerate(files.items()):
        own = table[table["hospital"] == site]
        (own if position else own.drop(columns="hospital")).to_csv(path, index=False)
    settings = {"data": folder / "all.csv", "target": "disease", "client_column": "hospital"}
    return settings | {"dtype": "float64", "device": "cpu", "progress": False}, files
