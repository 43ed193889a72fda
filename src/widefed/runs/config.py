"""Settings as TOML."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from widefed.errors import InputError
from widefed.runs.settings import Settings, read_settings

LOCAL_WORK = ("local_epochs", "local_steps")


def read_config(path: Path, overrides: Mapping[str, Any] | None = None) -> Settings:
    """A file's settings, with `overrides` in their place where given."""
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    given = {key: value for key, value in (overrides or {}).items() if value is not None}
    if given.keys() & LOCAL_WORK:
        values = {key: value for key, value in values.items() if key not in LOCAL_WORK}
    return read_settings(values | given)


def as_table(settings: Settings) -> dict[str, Any]:
    return {key: value for key, value in settings if value is not None}


def as_toml(settings: Settings) -> str:
    return tomli_w.dumps(as_table(settings))
