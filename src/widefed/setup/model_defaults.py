"""The optimiser and learning rate of the models for which the usual ones do not work."""

from widefed.algorithms.optimizers import SGD
from widefed.config.settings import Settings
from widefed.federated.resolved_config import ResolvedConfig
from widefed.models.pretrained import is_pretrained
from widefed.setup.adaptation import trains_only_new_layers

# For training pretrained weights themselves.
ADAPTIVE_LR, SGD_LR = 5e-5, 0.005


def with_model_defaults(settings: Settings, config: ResolvedConfig, reads_text: bool) -> Settings:
    """Pretrained and text models get AdamW, unless the algorithm needs SGD.

    Pretrained weights get a small rate, while adapters and a new head keep the optimiser's usual one.
    """
    pretrained = is_pretrained(settings.model)
    optimizer = config.work.optimizer
    momentum = optimizer.momentum if isinstance(optimizer, SGD) else None
    needs_sgd = config.algorithm.needs_sgd or config.algorithm.single_gradient
    if (pretrained or reads_text) and "optimizer" not in settings.model_fields_set and not needs_sgd:
        settings, momentum = settings.changed(optimizer="adamw"), None
    if pretrained and settings.lr is None and not trains_only_new_layers(settings.lora, settings.freeze):
        return settings.changed(lr=ADAPTIVE_LR if momentum is None else round(SGD_LR * (1 - momentum), 12))
    return settings
