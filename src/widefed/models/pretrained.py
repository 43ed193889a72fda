"""Pretrained models from the Hugging Face Hub or a folder, named as hf:NAME or timm:NAME."""


def transformers_name(model: str) -> str | None:
    """NAME, if the model is hf:NAME."""
    return model.removeprefix("hf:") if model.startswith("hf:") else None
