"""Describes how a model was fitted, from the `model` entry of metrics.json and the run's config."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from imgclf.formatting import format_count

type Metrics = Mapping[str, Any]

_MODEL_NAMES = {
    "dinov2_small": "DINOv2-small",
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "cnn": "convolutional network",
    "mlp": "multilayer perceptron",
    "residual": "residual network",
    "module": "custom network",
}
_OPTIMIZER_NAMES = {"sgd": "stochastic gradient descent", "adam": "Adam", "adamw": "AdamW", "rmsprop": "RMSprop"}
_SCHEDULES = {
    "constant": "a constant learning rate of {:g}",
    "cosine": "a cosine schedule from a learning rate of {:g}",
    "one_cycle": "a one-cycle schedule with a peak learning rate of {:g}",
}
_AUGMENTATIONS = {
    "flip_horizontal": "horizontal flips",
    "flip_vertical": "vertical flips",
    "rotation": "rotation (±{:g}°)",
    "shift": "translation (±{percent:g}%)",
    "shear": "shear (±{:g}°)",
    "zoom": "zoom (±{percent:g}%)",
    "brightness": "brightness scaling (±{percent:g}%)",
    "contrast": "contrast scaling (±{percent:g}%)",
}


def is_probe_result(metrics: Metrics) -> bool:
    return metrics.get("model", {}).get("estimator") == "linear_probe"


def format_model_title(metrics: Metrics) -> str:
    """Returns a short description of the model, or "" if `metrics` has no `model`."""
    if not (model := metrics.get("model")):
        return ""
    name = _MODEL_NAMES[model["name"]]
    if is_probe_result(metrics):
        penalty = f", penalty {model['penalty']:.3g}" if "penalty" in model else ""
        return f"linear probe (ridge regression{penalty}) on frozen {name}"
    if model["estimator"] == "fine_tuning":
        return f"{name}, fine-tuned{_format_epochs(metrics)}"
    return f"{name}, trained from scratch{_format_epochs(metrics)}"


def describe_fitting(metrics: Metrics, config: ConfigDict) -> list[str]:
    """Returns sentences on the architecture and the fitting procedure."""
    if not (model := metrics.get("model")):
        return []
    name, parameters = _MODEL_NAMES[model["name"]], format_count(model["fitted_parameters"], "parameter")
    weights = f"pretrained {name} (weights: {model.get('weights')})"
    weighting = ["Classes were weighted by their inverse frequency."] * config.train.balance_classes
    if is_probe_result(metrics):
        return [
            f"The model is a linear probe: a ridge regression with {parameters} on the standardized features of a "
            f"frozen, {weights}, solved in closed form.",
            _describe_penalty(model),
            *weighting,
        ]
    if model["estimator"] == "fine_tuning":
        blocks = f"the last {model['trained_blocks']} of its {model['blocks']} blocks"
        architecture = (
            f"A linear head on a {weights} was initialized by ridge regression. The head and "
            f"{blocks if model['trained_blocks'] < model['blocks'] else 'the whole backbone'} ({parameters}) were "
            f"then fine-tuned, the backbone at {config.finetune.backbone_rate:g} times the learning rate."
        )
    else:
        architecture = f"A {name} with {parameters}{_describe_layers(model['name'], config)} was trained from scratch."
    return [architecture, _describe_optimizer(config), *weighting, *_describe_regularization(metrics, config)]


def describe_calibration(metrics: Metrics) -> str:
    """Returns the calibration of the probabilities on the primary split."""
    if "per_fold" in metrics.get("test", ()):
        temperatures = metrics.get("model", {}).get("fold_temperatures", [])
        if calibrated_count := sum(temperature != 1 for temperature in temperatures):
            fold_text = f"{calibrated_count} of {len(temperatures)} folds"
            return f"In {fold_text}, temperature scaling was fitted on the validation images."
        return "The out-of-fold probabilities have no temperature scaling." if temperatures else ""
    if metrics["temperature"] == 1:
        return "The probabilities have no temperature scaling."
    temperature = metrics["temperature"]
    return f"Probabilities use temperature scaling ({temperature:.2f}), fitted on the training run’s held-out images."


def _format_epochs(metrics: Metrics) -> str:
    return f" for {format_count(metrics['epochs']['run'], 'epoch')}" if "epochs" in metrics else ""


def _describe_penalty(model: Metrics) -> str:
    penalty_text = f" of {model['penalty']:.3g}" if "penalty" in model else ""
    if not model.get("is_penalty_selected", True):
        return f"There were too few training images to select the penalty, so it has the default value{penalty_text}."
    text = f"The penalty{penalty_text} and the logit scale were selected by cross-validation on the training images"
    if penalties := model.get("fold_penalties"):
        penalty_range_text = " to ".join(
            dict.fromkeys(f"{penalty:.3g}" for penalty in (min(penalties), max(penalties)))
        )
        text += f"; each fold repeated this selection without its test images (penalty {penalty_range_text})"
    return f"{text}."


def _describe_layers(name: str, config: ConfigDict) -> str:
    layers = {
        "filters": name in ("cnn", "residual") and config.model.filters,
        "hidden units": name in ("cnn", "mlp") and config.model.dense,
    }
    details = [f"{title}: {', '.join(map(str, widths))}" for title, widths in layers.items() if widths]
    details += [f"activation: {config.model.activation}"] * bool(details)
    details += ["batch normalization"] * (name == "residual" or (name == "cnn" and any(config.model.batch_norm)))
    details += [f"dropout: {config.model.dropout:g}"] * bool(layers["hidden units"] and config.model.dropout)
    return f" ({'; '.join(details)})" if details else ""


def _describe_optimizer(config: ConfigDict) -> str:
    optimizer, train = config.optimizer, config.train
    options = {
        "momentum": optimizer.name in ("sgd", "rmsprop") and optimizer.momentum,
        "weight decay": optimizer.weight_decay,
        "gradient clipping at a norm of": optimizer.clip_norm,
        "label smoothing": train.label_smoothing,
    }
    details = [_SCHEDULES[optimizer.schedule].format(optimizer.learning_rate)]
    details += [f"{title} {value:g}" for title, value in options.items() if value]
    details += ["bfloat16 arithmetic"] * (train.precision == "bfloat16")
    return (
        f"The cross-entropy was minimized by {_OPTIMIZER_NAMES[optimizer.name]} for {'up to ' * bool(train.patience)}"
        f"{format_count(train.epochs, 'epoch')}, with {', '.join(details)} and a batch size of {train.batch_size:,}."
    )


def _describe_regularization(metrics: Metrics, config: ConfigDict) -> list[str]:
    augmentations = [
        text.format(value, percent=100 * value)
        for name, text in _AUGMENTATIONS.items()
        if (value := config.augment[name])
    ]
    sentences = [f"Training images were augmented by random {', '.join(augmentations)}."] if augmentations else []
    if config.train.patience:
        epochs = format_count(config.train.patience, "epoch")
        sentences.append(f"Training was set to stop after {epochs} without a lower validation loss.")
    if config.train.keep_best:
        sentences.append("The weights of the epoch with the lowest validation loss were selected.")
    if (config.train.patience or config.train.keep_best) and (epoch_counts := metrics.get("epochs")):
        fold_median_suffix = ", the median of the folds" if "fold_temperatures" in metrics["model"] else ""
        sentences.append(f"The saved model has the weights of epoch {epoch_counts['kept']:,}{fold_median_suffix}.")
    return sentences
