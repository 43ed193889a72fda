"""Choosing the tokeniser that a run's model reads text with, and loading it."""

import functools
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from widefed.config.settings import Settings
from widefed.data.preprocessing import TextInputs
from widefed.data.reading import TEXT_MODELS
from widefed.data.tokens import BYTES, USUAL_MAX_LENGTH, ByteTokeniser, Encoding, Tokeniser
from widefed.errors import InputError
from widefed.models import hub
from widefed.models.builtin import reads_tokens
from widefed.models.pretrained import padding_id, transformers_name

# A tokeniser that states no limit has an enormous one.
LARGEST_REAL_LIMIT = 10**9
# These kinds of model number their positions from 2.
OFFSET_POSITIONS = ("roberta", "camembert", "mpnet", "longformer")


@dataclass(frozen=True)
class PretrainedTokeniser(Tokeniser):
    library: Any = field(default=None, compare=False, repr=False)  # The tokeniser of transformers.

    def added_tokens(self, is_pair: bool) -> int:
        return int(self.library.num_special_tokens_to_add(is_pair))

    def encode(self, columns: Sequence[list[str]]) -> list[Encoding]:
        # Types that are all 0 are a model's default.
        has_types = any(self.library(*["a"] * len(columns)).get("token_type_ids", ()))

        def encoded(texts: Sequence[list[str]], limit: int, was_cut: bool) -> list[Encoding]:
            batch = self.library(*texts, truncation=True, max_length=limit, return_attention_mask=False)
            types = batch["token_type_ids"] if has_types else [None] * len(texts[0])
            return [Encoding(*each, was_cut) for each in zip(batch["input_ids"], types, strict=True)]

        # With room for one more token, the texts that are too long show themselves.
        examples = encoded(columns, self.max_length + 1, False)
        if long := [row for row, each in enumerate(examples) if len(each.ids) > self.max_length]:
            shortened = encoded([[column[row] for row in long] for column in columns], self.max_length, True)
            for row, each in zip(long, shortened, strict=True):
                examples[row] = each
        return examples


def tokeniser_name(settings: Settings, module: object = None) -> str | None:
    """bytes or hf:NAME, or None if the model reads no text. `module` is a model given as an object."""
    name = _pretrained_name(module) or settings.model
    if transformers_name(name):
        return name
    if reads_tokens(name):
        return BYTES
    for setting in ("text", "max_length"):
        if getattr(settings, setting) is not None:
            raise InputError(f"{setting} applies to a model that reads text. {TEXT_MODELS}")
    return None


def load_tokeniser(name: str, settings: Settings) -> Tokeniser:
    max_length, pads_fully = settings.max_length, settings.public is not None
    if name == BYTES:
        return ByteTokeniser(name, max_length or USUAL_MAX_LENGTH, pads_fully)
    library, config, vocabulary = _load(name)
    positions = getattr(config, "max_position_embeddings", None) or 0
    positions -= 2 * any(kind in config.model_type for kind in OFFSET_POSITIONS)
    limits = [int(each) for each in (library.model_max_length, positions) if 0 < each < LARGEST_REAL_LIMIT]
    if max_length and limits and max_length > min(limits):
        raise InputError(f"max_length is {max_length:,}, and {name} reads at most {min(limits):,} tokens.")
    max_length = max_length or min(limits, default=USUAL_MAX_LENGTH)
    return PretrainedTokeniser(name, max_length, pads_fully, padding_id(config), vocabulary, library)


def padding_id_of(model: str) -> int:
    """The token that the model hf:NAME takes for padding."""
    return padding_id(_config(model))


def trained_tokeniser(fitted: TextInputs, module: nn.Module) -> Tokeniser:
    """The tokeniser that a run used. It is looked for with the model, whose folder may have moved."""
    if fitted.tokeniser == BYTES:
        return ByteTokeniser(BYTES, fitted.max_length)
    name = _pretrained_name(module) or fitted.tokeniser
    library, _, vocabulary = _load(name)
    if vocabulary != fitted.vocabulary:
        raise InputError(
            f"The tokeniser of {name} has another vocabulary than the one that the run trained with. Set "
            "model to hf:NAME, with a copy of the original."
        )
    return PretrainedTokeniser(name, fitted.max_length, False, fitted.padding_id, vocabulary, library)


def _pretrained_name(module: object) -> str | None:
    """hf:NAME, for a module that is or that wraps a text model that transformers loaded from NAME."""
    for each in module.modules() if isinstance(module, nn.Module) else ():
        if getattr(each, "main_input_name", None) == "input_ids" and getattr(each, "name_or_path", None):
            return f"hf:{each.name_or_path}"
    return None


def _from_pretrained(kind: str, name: str) -> Any:
    """`kind` is a class of transformers."""
    transformers = hub.library("transformers", f"The model {name}")
    with hub.loading(name):
        return getattr(transformers, kind).from_pretrained(transformers_name(name), trust_remote_code=False)


def _config(name: str) -> Any:
    return _from_pretrained("AutoConfig", name).get_text_config()


@functools.lru_cache(maxsize=4)
def _load(name: str) -> tuple[Any, Any, str]:
    """The tokeniser of hf:NAME, the model's config, and a digest of the vocabulary."""
    config = _config(name)
    if not hasattr(config, "vocab_size"):
        raise InputError(f"{name} is not a text model, so it cannot read a table. {TEXT_MODELS}")
    library = _from_pretrained("AutoTokenizer", name)
    library.truncation_side = "right"
    tokens = library.get_vocab()
    # Without a tokeniser's files, transformers builds one that has only the special tokens.
    if tokens.keys() <= set(library.all_special_tokens):
        raise InputError(f"{name} has no tokeniser. Save one beside the model, with save_pretrained.")
    return library, config, hashlib.sha256(json.dumps(tokens, sort_keys=True).encode()).hexdigest()
