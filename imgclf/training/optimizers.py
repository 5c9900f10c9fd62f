"""Optimizers and learning-rate schedules, built from Optax."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from imgclf.models.backbones.backbone import HEAD_LAYER

_EPSILON = 1e-7
_ADAM_BETA_2 = 0.999
_EMBEDDING_NAMES = ("class_token", "positions")
# Schedules span a nominal step count, so that runs of any length share one compiled program.
_NOMINAL_STEP_COUNT = 1000
SCHEDULES: dict[str, Callable[[], Any]] = {
    "constant": lambda: optax.constant_schedule(1.0),
    "cosine": lambda: optax.cosine_decay_schedule(1.0, _NOMINAL_STEP_COUNT),
    "one_cycle": lambda: optax.cosine_onecycle_schedule(_NOMINAL_STEP_COUNT, 1.0),
}
# Each takes the settings, the learning rate and the step index.
OPTIMIZERS: dict[str, Callable[["Optimizer", Any, Any], optax.GradientTransformation]] = {
    "sgd": lambda optimizer, step_size, _: optax.sgd(step_size, optimizer.momentum),
    "adam": lambda _, step_size, step: optax.adam(step_size, eps=_compute_adam_epsilon(step)),
    "adamw": lambda optimizer, step_size, step: optax.adamw(
        step_size,
        eps=_compute_adam_epsilon(step),
        weight_decay=0 if optimizer.weight_decay is None else optimizer.weight_decay,
        mask=_mask_kernels,
    ),
    "rmsprop": lambda optimizer, step_size, _: optax.rmsprop(step_size, eps=_EPSILON, momentum=optimizer.momentum),
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Optimizer:
    """The `optimizer` settings as a pytree. A traced field of None removes its operation from the program."""

    name: str = field(metadata={"static": True})
    schedule: str = field(metadata={"static": True})
    clip_norm: float = field(metadata={"static": True})
    learning_rate: Any
    momentum: Any = None
    weight_decay: Any = None
    backbone_rate: Any = None  # Multiplies the learning rate of every layer but the head.

    @classmethod
    def from_config(cls, config: ConfigDict) -> "Optimizer":
        values = dict(config.optimizer)
        static_values = [values.pop(name) for name in ("name", "schedule", "clip_norm")]
        values = {name: value for name, value in values.items() if value}
        if config.finetune.blocks and config.finetune.backbone_rate != 1:
            values["backbone_rate"] = config.finetune.backbone_rate
        return cls(*static_values, **jax.tree.map(np.float32, values))

    def compute_learning_rate(self, completed_fraction: jax.Array) -> jax.Array:
        return self.learning_rate * SCHEDULES[self.schedule]()(completed_fraction * _NOMINAL_STEP_COUNT)

    def create_transformation(self, learning_rate: Any, step: Any = 0) -> optax.GradientTransformation:
        """The order of the chain determines the checkpoint keys of the optimizer state."""
        chain = [optax.clip_by_global_norm(self.clip_norm)] if self.clip_norm else []
        if self.weight_decay is not None and self.name != "adamw":
            chain.append(optax.add_decayed_weights(self.weight_decay, _mask_kernels))
        chain.append(OPTIMIZERS[self.name](self, learning_rate, step))
        if self.backbone_rate is not None:
            chain.append(optax.masked(optax.scale(self.backbone_rate), _mask_backbone))
        return optax.chain(*chain)


def _compute_adam_epsilon(step: Any) -> Any:
    """Keras adds epsilon to the root of the second moment before its bias correction, and Optax after."""
    return _EPSILON * jax.lax.rsqrt(-jnp.expm1((step + 1) * math.log(_ADAM_BETA_2)))


def _mask_backbone(params: Any) -> Any:
    return {name: name != HEAD_LAYER for name in params}


def _mask_kernels(params: Any) -> Any:
    """Excludes biases, normalization scales and a ViT's class token and position embeddings from weight decay."""
    return jax.tree.map_with_path(lambda path, leaf: leaf.ndim > 1 and path[-1].key not in _EMBEDDING_NAMES, params)
