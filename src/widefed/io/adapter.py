"""A run's adapters in peft's own format, for use without widefed."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from widefed.io import folder as files


def is_peft_model(model: nn.Module) -> bool:
    """Without importing peft, which is slow."""
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def write_adapter(model: Any, folder: Path) -> None:
    """Write nothing if peft's format would lose trained weights, since it would then load another model."""
    if not is_peft_model(model):
        return
    saved = sys.modules["peft"].get_peft_model_state_dict(
        model, adapter_name=next(iter(model.peft_config)), save_embedding_layers=False
    )
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    if len(model.peft_config) == 1 and sum(each.numel() for each in saved.values()) < trained:
        return
    with TemporaryDirectory() as scratch:
        # By default, peft would ask the Hub whether the embeddings were resized.
        model.save_pretrained(scratch, save_embedding_layers=False)
        for path in Path(scratch).rglob("adapter_*"):  # Not its blank model card.
            target = folder / files.ADAPTER / path.relative_to(scratch)
            target.parent.mkdir(parents=True, exist_ok=True)
            files.write_whole(target, path.read_bytes())
