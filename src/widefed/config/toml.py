"""Settings as TOML."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from widefed.config.settings import Settings, read_settings
from widefed.errors import InputError

LOCAL_WORK = ("local_epochs", "local_steps")


def read_config(path: Path, overrides: Mapping[str, Any] | None = None) -> Settings:
    """A file's settings, with `overrides` in their place where given."""
    return one_run_settings(read_toml(path), overrides or {}, path)


def one_run_settings(values: Mapping[str, Any], overrides: Mapping[str, Any], file: object) -> Settings:
    if "vary" in values:
        raise InputError(f"{file} has a [vary] table, so it describes a sweep. Give it to sweep.")
    if "seeds" in values:
        raise InputError(f"{file} has a number of seeds, so it describes a comparison. Give it to compare.")
    return read_settings(overlay(values, overrides))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def overlay(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An override of None counts as not given. One kind of local work replaces the other."""
    given = {key: value for key, value in overrides.items() if value is not None}
    replaced = LOCAL_WORK if given.keys() & LOCAL_WORK else ()
    return {key: value for key, value in values.items() if key not in replaced} | given


def as_table(settings: Settings) -> dict[str, Any]:
    return {key: value for key, value in settings if value is not None}


def as_toml(settings: Settings) -> str:
    return tomli_w.dumps(as_table(settings))
