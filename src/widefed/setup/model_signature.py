"""What a run's model takes, as far as that shows before it is built."""

import inspect
from contextlib import suppress

from torch import nn

from widefed.data.objects.collation import MASK, TOKENS, ModelSignature
from widefed.data.objects.hugging_face_entries import TOKEN_COLUMNS
from widefed.models.builtin import is_built_in, takes_integers_as_reals
from widefed.models.pretrained import transformers_name
from widefed.setup.tokenising import padding_id_of


def signature_of(name: str, module: object) -> ModelSignature:
    """`module` is the model, if it was given as an object."""
    if takes_integers_as_reals(name):
        return ModelSignature(None, ("inputs",))
    if is_built_in(name):  # It reads tokens.
        return ModelSignature(name, (TOKENS, MASK), takes_tokens=True)
    if transformers_name(name):
        return ModelSignature(name, takes_tokens=True, pad_id=lambda: padding_id_of(name))
    if not isinstance(module, nn.Module):
        return ModelSignature(name)
    keywords = None
    is_text_model = getattr(module, "main_input_name", None) == TOKENS
    with suppress(ValueError):  # A compiled forward may have no signature.
        parameters = inspect.signature(module.forward).parameters.values()
        keywords = [
            each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]
        if any(each.kind == each.VAR_KEYWORD for each in parameters) and (
            is_text_model or TOKENS in keywords
        ):
            keywords += [each for each in TOKEN_COLUMNS if each not in keywords]
    takes_tokens = is_text_model or {TOKENS, MASK} <= set(keywords or ())
    return ModelSignature(name, tuple(keywords) if keywords else None, takes_tokens, lambda: _pad_id(module))


def _pad_id(module: nn.Module) -> int | None:
    """That of a config of transformers, or else of the largest embedding, which is the vocabulary's."""
    for each in module.modules():
        if (token := getattr(getattr(each, "config", None), "pad_token_id", None)) is not None:
            return int(token)
    tables = [each for each in module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
    return max(tables, key=lambda table: table.num_embeddings).padding_idx if tables else None
