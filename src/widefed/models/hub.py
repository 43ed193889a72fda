"""Reading a pretrained model's files from a folder or the Hugging Face Hub, quietly and with clear errors."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

from widefed.errors import InputError, import_optional, one_line

CONFIG, WEIGHTS = "config.json", "model.safetensors"


def library(name: str, purpose: str) -> Any:
    return import_optional(name, purpose, "pretrained")


@contextmanager
def loading(model: str) -> Iterator[None]:
    """Silence the libraries while they read `model`, such as hf:NAME, and report a failure as one error."""
    hub_utils = library("huggingface_hub.utils", f"The model {model}")
    with ExitStack() as restore, warnings.catch_warnings(action="ignore"):
        had_bars = not hub_utils.are_progress_bars_disabled()
        restore.callback(hub_utils.enable_progress_bars if had_bars else hub_utils.disable_progress_bars)
        if model.startswith("hf:"):
            transformers_logging = library("transformers.utils.logging", f"The model {model}")
            if transformers_logging.is_progress_bar_enabled():
                transformers_logging.disable_progress_bar()
                restore.callback(transformers_logging.enable_progress_bar)
        hub_utils.disable_progress_bars()
        for logger in map(logging.getLogger, ("huggingface_hub", "transformers", "timm")):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"Cannot load the model {model} ({one_line(error)}).") from error


def model_file(model: str, place: str, name: str) -> Path | None:
    """The file `name` of the folder or repository `place`, downloaded if need be. None if it has none."""
    if Path(place).is_dir():
        return Path(place, name) if Path(place, name).is_file() else None
    hub, errors = (
        library(each, f"The model {model}") for each in ("huggingface_hub", "huggingface_hub.errors")
    )
    try:
        return Path(hub.hf_hub_download(place, name))
    except errors.HFValidationError:
        raise InputError(f"{model} names neither a folder nor a model of the Hugging Face Hub.") from None
    except errors.GatedRepoError:
        raise InputError(
            f"The model {model} is gated. Accept its terms on the Hugging Face Hub, and run hf auth login."
        ) from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"{model} names no folder, and no model of the Hugging Face Hub that you may read. Check the "
            "spelling, or for a private model run hf auth login."
        ) from None
    except errors.LocalEntryNotFoundError as error:
        # A mirror may answer with a plain 404, and offline the cache remembers which files do not exist.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status == HTTPStatus.NOT_FOUND or hub.try_to_load_from_cache(place, name) is hub._CACHED_NO_EXIST:
            return None
        raise InputError(
            f"{model} names no folder and is not in the cache, and the Hugging Face Hub did not supply it "
            f"({one_line(error.__cause__ or error)}). Check the name and the network, or name a folder that "
            "holds the model."
        ) from None
    except errors.EntryNotFoundError:
        return None


def require_model_files(model: str, place: str, *weights: str) -> Path:
    """The folder with the model's configuration and with one of the files `weights`."""
    config = model_file(model, place, CONFIG)
    if config is None:
        raise InputError(f"{model} has no {CONFIG}. Name a whole model, as its library saves it.")
    if not any(model_file(model, place, name) for name in weights):
        raise InputError(
            f"{model} has no {WEIGHTS}. Weights in other formats are pickles, which can run code, so they "
            "are not loaded. Save the model as safetensors, and name its folder."
        )
    return config.parent
