"""Small tables of text, and tiny text models in the folders that transformers saves."""

import numpy as np
import pandas as pd
import pytest
from helpers import seeded

LSTM = "lstm:hidden=4,layers=1,embedding=3"
WORDS = ["good", "bad", "film", "plot", "the", "was", "very", "not", "a", ","]


def reviews(rows=24, seed=0):
    rng = np.random.default_rng(seed)
    texts = [" ".join(rng.choice(WORDS, rng.integers(3, 9))) for _ in range(rows)]
    return pd.DataFrame({"review": texts, "mood": ["glad", "sad"] * (rows // 2)})


def decoded(examples):
    """The texts that the byte tokens of these examples stand for."""
    batch = examples.take(np.sort(examples.rows))[0]
    rows = (
        ids[mask.bool() & (ids > 0)]
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    )
    return [bytes((ids - 1).tolist()).decode(errors="backslashreplace") for ids in rows]


def save_text_model(folder, kind, words=WORDS):
    """bert takes pairs. gpt2 has no padding token, and pads on the left. fnet does not ignore padding."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    vocabulary = {token: number for number, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words])}
    sizes = {"vocab_size": len(vocabulary), "hidden_size": 8, "num_hidden_layers": 1}
    sizes |= {"max_position_embeddings": 16, "initializer_range": 0.5}
    if kind == "gpt2":
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tokeniser = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, eos_token="[SEP]", padding_side="left"
        )
        sizes |= {"bos_token_id": 3, "eos_token_id": 3, "num_attention_heads": 2}
        sizes |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    else:
        tokeniser = transformers.BertTokenizer(vocabulary)
        sizes |= {"intermediate_size": 8, "pad_token_id": 0, "hidden_dropout_prob": 0}
        sizes |= {"num_attention_heads": 2, "attention_probs_dropout_prob": 0} if kind == "bert" else {}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    seeded(lambda: transformers.AutoModel.from_config(config)).save_pretrained(folder)
    tokeniser.save_pretrained(folder)
    return f"hf:{folder}"
