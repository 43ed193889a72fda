"""Pretrained models from the Hugging Face Hub or a folder, named as hf:NAME or timm:NAME.

Their weights are read only from safetensors files, and no code that comes with them is run.
"""

import copy
import inspect
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from widefed.errors import InputError, unknown
from widefed.models.head import NEW_LAYERS, head_names, is_inside
from widefed.models.hub import CONFIG, WEIGHTS, library, loading, model_file, require_model_files
from widefed.models.image_format import ImageConversion, ImageFormat, PixelScale

EXAMPLES = {"hf": "hf:distilbert/distilbert-base-uncased", "timm": "timm:resnet18.a1_in1k"}
TIMM_KEY = "architecture"  # Only timm writes it into a model's configuration.


def is_pretrained(model: object) -> bool:
    return isinstance(model, str) and model.startswith(("hf:", "timm:"))


def transformers_name(model: str) -> str | None:
    """NAME, if the model is hf:NAME."""
    return model.removeprefix("hf:") if model.startswith("hf:") else None


def padding_id(config: Any) -> int:
    """The token that a transformers model with this text config takes for padding."""
    for name in ("pad_token_id", "eos_token_id"):
        if (token := getattr(config, name, None)) is not None:
            return int(token[0] if isinstance(token, list) else token)
    return 0


def load_pretrained(name: str) -> "Pretrained":
    source, _, place = name.partition(":")
    if not place:
        raise InputError(f"Name the model after {source}:, as in {EXAMPLES[source]}.")
    with loading(name):
        return (_Transformers if source == "hf" else _Timm)(name, place)


class Pretrained:
    """Weights that were read once, from which each run builds its own model."""

    name: str
    model: Any
    images: ImageFormat | None  # None for a text model.

    def build(
        self,
        shape: Sequence[int],
        outputs: int,
        classes: Sequence[str] | None = None,
        pixels: PixelScale | None = None,
        side: int | None = None,
    ) -> nn.Module:
        """A model in evaluation mode, with a new head from the global generator.

        Its other parameters share their memory with these weights, so copy one before you write to it.
        """
        shared = {id(each): nn.Parameter(each.data, each.requires_grad) for each in self.model.parameters()}
        model: nn.Module = copy.deepcopy(self.model, shared)
        self._replace_head(model, outputs, classes)
        if self.images:
            self.images.require_suited(self.name, shape)
            side = side or self.images.default_side(shape)
            conversion = ImageConversion(self.images, side, pixels, self._accept_side(model, side))
            model.register_forward_pre_hook(conversion, with_kwargs=True)
        return model.eval()

    def _replace_head(self, model: Any, outputs: int, classes: Sequence[str] | None) -> None:
        raise NotImplementedError

    def _accept_side(self, model: Any, side: int) -> dict[str, Any]:
        """Fit the model to images of this side. Returns the keywords that its forward pass then needs."""
        raise NotImplementedError


class _Transformers(Pretrained):
    def __init__(self, name: str, place: str) -> None:
        self.name = name
        transformers = library("transformers", f"The model {name}")
        folder = require_model_files(name, place, WEIGHTS, f"{WEIGHTS}.index.json")
        config = _read_config(transformers, name, folder)
        if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            kind, self.images = transformers.AutoModelForSequenceClassification, None
            _prepare_for_padding(config.get_text_config())
        elif type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            kind = transformers.AutoModelForImageClassification
            self.images = _image_format(transformers, name, place, config)
        else:
            raise InputError(
                f"{name} is of the type {config.model_type}, for which transformers has no classifier of "
                "texts or images. Use another model, or build your own and pass it as file.py:name."
            )
        self.model, absent = _read_weights(kind, place, config)
        if _lacking_layers(self.model, absent):
            absent -= _read_backbone(self.model, place, absent)
        if lacking := _lacking_layers(self.model, absent):
            raise InputError(
                f"The weights of {name} do not fit its {CONFIG}: they have none for {lacking[0]}."
            )
        self._untrained = _layers_of(absent)
        in_base = [layer for layer in self._untrained if not is_inside(layer, head_names(self.model))]
        setattr(self.model, NEW_LAYERS, tuple(in_base))

    def _replace_head(self, model: Any, outputs: int, classes: Sequence[str] | None) -> None:
        head = head_names(model)
        dense = [
            n for n, layer in model.named_modules() if isinstance(layer, nn.Linear) and is_inside(n, head)
        ]
        for name in dense:
            if name == dense[-1] or name in self._untrained:
                old = model.get_submodule(name)
                width = outputs if name == dense[-1] else old.out_features
                layer = nn.Linear(old.in_features, width, old.bias is not None)
                nn.init.normal_(layer.weight, std=getattr(model.config, "initializer_range", 0.02))
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
                model.set_submodule(name, layer)
        labels = classes if classes and len(classes) == outputs else [f"LABEL_{k}" for k in range(outputs)]
        model.config.id2label = dict(enumerate(labels))
        model.config.label2id = {label: number for number, label in enumerate(labels)}
        model.config.problem_type, model.num_labels = None, outputs

    def _accept_side(self, model: Any, side: int) -> dict[str, Any]:
        keyword = "interpolate_pos_encoding"
        is_other = side != getattr(model.config, "image_size", side)
        return {keyword: True} if is_other and keyword in inspect.signature(model.forward).parameters else {}


def _read_weights(kind: Any, place: str, config: Any) -> tuple[Any, set[str]]:
    """A model of this class, and the names of the weights that the files did not supply."""
    model, found = kind.from_pretrained(
        place,
        config=config,
        dtype=torch.float32,
        use_safetensors=True,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    return model, {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}


def _read_backbone(model: Any, place: str, absent: set[str]) -> set[str]:
    """Supply what the files give the backbone alone, and return those of the `absent` names.

    For a ViT that was saved without a head, transformers 5.15 finds the weights only in this way.
    """
    backbone, still_absent = _read_weights(type(model.base_model), place, model.config)
    prefix = f"{model.base_model_prefix}."
    found = {
        prefix + key: weight
        for key, weight in backbone.state_dict().items()
        if prefix + key in absent and key not in still_absent
    }
    model.load_state_dict(found, strict=False)
    return set(found)


def _layers_of(weights: set[str]) -> list[str]:
    return sorted({key.rpartition(".")[0] for key in weights})


def _lacking_layers(model: nn.Module, absent: set[str]) -> list[str]:
    """A model that was trained on masked words has no pooler, which then belongs to the head."""
    head = head_names(model)
    return [
        each for each in _layers_of(absent) if not is_inside(each, head) and "pooler" not in each.split(".")
    ]


def _read_config(transformers: Any, name: str, folder: Path) -> Any:
    described = transformers.PretrainedConfig.get_config_dict(folder)[0]
    if TIMM_KEY in described:
        raise InputError(f"{name} is a model of timm. Write timm: in place of hf:.")
    if (kind := described.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers does not know the type of {name} ({kind}), and code that comes with a model is "
            "never run. Upgrade transformers, or build the model yourself and pass it as file.py:name."
        )
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.num_labels, config.return_dict = 2, True
    return config


def _prepare_for_padding(config: Any) -> None:
    """A decoder classifies a text by its last token, which it finds from the padding. It needs no cache."""
    if getattr(config, "use_cache", False):
        config.use_cache = False
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = padding_id(config)


def _image_format(transformers: Any, name: str, place: str, config: Any) -> ImageFormat:
    """From the model's image processor. A model without one gets pixels from 0 to 1."""
    channels, side = getattr(config, "num_channels", 3), getattr(config, "image_size", 224)
    mean, deviation = torch.zeros(channels).double(), torch.ones(channels).double()
    if model_file(name, place, "preprocessor_config.json"):
        processor = transformers.AutoImageProcessor.from_pretrained(place, trust_remote_code=False)
        size = processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size
        side = size.get("height") or size.get("shortest_edge") or side
        if getattr(processor, "do_normalize", False):
            mean, deviation = (
                mean + mean.new_tensor(processor.image_mean),
                deviation * mean.new_tensor(processor.image_std),
            )
        white = 255 * (processor.rescale_factor if processor.do_rescale else 1)
        # EfficientNet's processor may subtract 1 after it rescales.
        mean, deviation = (mean + getattr(processor, "rescale_offset", False)) / white, deviation / white
    has_positions = getattr(config, "patch_size", None) is not None and hasattr(config, "num_attention_heads")
    return ImageFormat(side, tuple(mean.tolist()), tuple(deviation.tolist()), has_positions)


class _Timm(Pretrained):
    def __init__(self, name: str, place: str) -> None:
        self.name = name
        timm = library("timm", f"The model {name}")
        if not Path(place).is_dir() and "/" not in place:
            place = _repository_of(timm, place)
        folder = require_model_files(name, place, WEIGHTS)
        if TIMM_KEY not in json.loads((folder / CONFIG).read_bytes()):
            raise InputError(
                f"{name} is not a model of timm. If it is transformers', write hf: in place of timm:."
            )
        self.model = timm.create_model(f"local-dir:{folder}", pretrained=True)
        trained = self.model.pretrained_cfg
        is_fixed = bool(trained.get("fixed_input_size"))
        self.images = ImageFormat(
            trained["input_size"][-1], tuple(trained["mean"]), tuple(trained["std"]), is_fixed
        )

    def _replace_head(self, model: Any, outputs: int, classes: Sequence[str] | None) -> None:
        model.reset_classifier(outputs)

    def _accept_side(self, model: Any, side: int) -> dict[str, Any]:
        assert self.images is not None
        if self.images.has_fixed_side and side != self.images.side:
            if not hasattr(model, "set_input_size"):
                raise InputError(
                    f"{self.name} takes only images of side {self.images.side}. Leave image_size out."
                )
            model.set_input_size(img_size=(side, side))
        return {}


def _repository_of(timm: Any, name: str) -> str:
    """Where the Hub has the weights that timm knows by this name. Without a tag, its default ones."""
    known = timm.list_pretrained()
    if not any(name in (each, each.partition(".")[0]) for each in known):
        raise unknown("pretrained model of timm", name, known)
    repository: str | None = timm.get_pretrained_cfg(name).hf_hub_id
    if not repository:
        raise InputError(f"The weights of timm:{name} are only a pickle, which can run code. Use another.")
    return repository
