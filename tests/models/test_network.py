import dataclasses
import hashlib
import json
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import imgclf
from imgclf.models.dual import create_dual_network, get_dual_layer_name
from imgclf.models.layers import create_kernel_initializer
from imgclf.models.network import Network
from imgclf.models.registry import MODEL_BUILDERS, build_network
from imgclf.settings import SETTINGS
from tests.models.custom_modules import ConvolutionalModule, Flat

INPUT_SHAPE = (8, 8, 3)


class MLP(nn.Module):
    widths: Any
    init_std: float = 0.1
    inference_scale: float = 1.0
    stop_gradient: bool = False
    offsets: Any = 0.0

    @nn.compact
    def __call__(self, images, train):
        x = images.reshape(len(images), -1)
        for width in self.widths:
            x = jax.lax.stop_gradient(x) if self.stop_gradient else x
            x = nn.Dense(width, kernel_init=nn.initializers.normal(self.init_std))(x)
        return (x if train else x * self.inference_scale) + jnp.sum(self.offsets)


def build_small_network(overrides, backend="matmul"):
    return build_network(imgclf.load_config(None, {"model.name": "cnn", "data.size": 8} | overrides), 3, backend)


def get_fingerprints(network):
    return np.array([network.init_fingerprint, network.training_fingerprint, network.inference_fingerprint])


def create_images(image_count, shape=INPUT_SHAPE):
    return np.random.default_rng(0).random((image_count, *shape), np.float32)


def test_registry_covers_model_name_choices():
    assert set(MODEL_BUILDERS) == set(SETTINGS["model.name"].choices)


@pytest.mark.parametrize(
    ("config_name", "class_count", "expected"),
    [
        ("olivetti", 40, 446_110),
        ("vehicles", 2, 458_990),
        ("fruits", 3, 103_427),
        ("fruits_tuned", 3, 61_411),
        ("planes_cars", 2, 635_522),
        ("tongue", 2, 472_057_346),
    ],
)
def test_parameter_count_matches_published(config_name, class_count, expected):
    network = build_network(imgclf.load_config(config_name), class_count, "matmul")
    assert network.parameter_count == expected == sum(row["parameters"] for row in network.list_layers())


def test_list_layers_returns_lenet_shapes():
    layers = build_network(imgclf.load_config("olivetti"), 40, "matmul").list_layers()
    assert [row["shape"] for row in layers] == [[28, 28, 1], [12, 12, 20], [4, 4, 50], [500], [40]]


@pytest.mark.parametrize("overrides", [{"model.batch_norm": "true,false"}, {"model.name": "residual"}])
def test_convolution_backends_share_variables(overrides):
    matmul_network, xla_network = (build_small_network(overrides, backend) for backend in ("matmul", "xla"))
    variables, images = jax.jit(matmul_network.init_variables)(jax.random.key(0)), create_images(2)
    logits = []
    for network, uses_xla, activation_size in ((matmul_network, False, 8 * 8 * 16), (xla_network, True, 0)):
        lowered = jax.jit(network.compute_logits).lower(variables, images)
        assert network.uses_xla_convolution == ("stablehlo.convolution" in lowered.as_text()) == uses_xla
        assert network.activation_size == activation_size
        logits.append(lowered.compile()(variables, images))
    np.testing.assert_allclose(*logits, atol=1e-5)


def test_bundled_network_is_cached_and_hashed_without_lowering(monkeypatch):
    monkeypatch.delattr(jax, "jit")
    network = build_small_network({"model.dense": 11})
    assert build_small_network({"model.dense": 11}) is network
    assert len({network, dataclasses.replace(network), build_small_network({"model.dense": 12})}) == 2


def test_conv_block_rejects_undersized_input():
    with pytest.raises(imgclf.UserError, match=r"4×4 input of layer conv2.*data\.size"):
        build_network(imgclf.load_config("olivetti", {"data.size": 12}), 2, "matmul").list_layers()


@pytest.mark.parametrize(
    "overrides", [{"model.batch_norm": True, "model.dropout": 0.5}, {"model.module": ConvolutionalModule}]
)
def test_apply_training_ignores_padding(overrides):
    network, images, keys = build_small_network(overrides), create_images(4), jax.random.split(jax.random.key(1), 4)
    variables, apply_training = jax.jit(network.init_variables)(jax.random.key(0)), jax.jit(network.apply_training)
    logits, updates = apply_training(variables, images, np.arange(4) < 3, keys)
    expected = apply_training(variables, images[:3], np.ones(3, bool), keys[:3])
    assert set(updates) == {"batch_stats"}
    jax.tree.map(lambda *leaves: np.testing.assert_allclose(*leaves, atol=1e-4), (logits[:3], updates), expected)


def test_frozen_layers_move_to_separate_collection():
    network, key, images = Network(MLP((4, 3)), INPUT_SHAPE), jax.random.key(0), create_images(2)
    frozen_network = dataclasses.replace(network, frozen_layers=("Dense_0",))
    variables, frozen_variables = network.init_variables(key), frozen_network.init_variables(key)
    assert frozen_network != network
    assert {name: list(layers) for name, layers in frozen_network.variable_shapes.items()} == {
        "params": ["Dense_1"],
        "frozen": ["Dense_0"],
    }
    jax.tree.map(np.testing.assert_array_equal, frozen_network.freeze_variables(variables), frozen_variables)
    expected = network.compute_logits(variables, images)
    logits, updates = frozen_network.apply_training(frozen_variables, images, np.ones(2, bool), key)
    np.testing.assert_array_equal([logits, frozen_network.compute_logits(frozen_variables, images)], [expected] * 2)
    assert updates == {}


def test_custom_module_reports_xla_convolution():
    assert build_small_network({"model.module": ConvolutionalModule}).uses_xla_convolution
    assert not build_small_network({"model.module": Flat}).uses_xla_convolution


@pytest.mark.parametrize(
    ("module", "message"),
    [(lambda class_count: Flat(class_count + 1), r"shape \(2, 4\)"), (lambda: Flat(3), "class count")],
)
def test_build_network_rejects_invalid_module(module, message):
    with pytest.raises(imgclf.UserError, match=message):
        build_small_network({"model.module": module})


@pytest.mark.parametrize("widths", [[8, 3], {8: "hidden", 3: "logits"}])
def test_network_with_unhashable_field_is_hashable(widths):
    assert len({Network(MLP(widths.copy()), INPUT_SHAPE) for _ in range(2)}) == 1


@pytest.mark.parametrize(
    ("fields", "expected_changes"),
    [
        ({"widths": [9, 3]}, [True, True, True]),
        ({"init_std": 0.2}, [True, False, False]),
        ({"inference_scale": 2.0}, [False, False, True]),
        ({"stop_gradient": True}, [False, False, False]),
    ],
)
def test_networks_with_different_computation_are_unequal(fields, expected_changes):
    baseline_network, changed_network = (
        Network(MLP(**{"widths": [8, 3]} | overrides), INPUT_SHAPE) for overrides in ({}, fields)
    )
    assert baseline_network != changed_network
    assert list(get_fingerprints(baseline_network) != get_fingerprints(changed_network)) == expected_changes


@pytest.mark.parametrize("array_size", [3, 10_000])
@pytest.mark.parametrize("convert_array", [np.array, jnp.array])
def test_fingerprints_depend_on_captured_arrays(array_size, convert_array):
    class CapturingModule(nn.Module):
        @nn.compact
        def __call__(self, images):
            return images.sum((1, 2)) * jnp.sum(
                self.param("scale", lambda _: constant * jnp.ones(array_size)) * constant
            )

    fingerprints = []
    for value in (1, 1, 2):
        constant = convert_array(np.r_[np.arange(array_size - 1), value].astype(np.float32))
        fingerprints.append(get_fingerprints(Network(CapturingModule(), INPUT_SHAPE)))
    assert (fingerprints[0] == fingerprints[1]).all()
    assert (fingerprints[0] != fingerprints[2]).all()


def test_networks_with_array_fields_are_comparable():
    networks = [Network(MLP([3], offsets=np.float32([0, value])), INPUT_SHAPE) for value in (1, 1, 2)]
    assert networks[2] not in set(networks[:2])
    assert networks[0] == dataclasses.replace(networks[0])


def test_fingerprints_match_stored_format():
    module, key, images = Flat(3), jax.random.key(0), create_images(2)

    def init_variables(key):
        return module.init(key, jnp.zeros((1, *INPUT_SHAPE)))

    def apply_training(variables, images):
        return module.apply(variables, images, mutable=[])

    # The function names are part of the stored hashes.
    init_variables.__name__, apply_training.__name__ = "init", "train"
    init_text = jax.jit(init_variables).lower(key).as_text()
    training_text = jax.jit(apply_training).lower(init_variables(key), images).as_text()
    network = Network(module, INPUT_SHAPE)
    assert network.init_fingerprint == hashlib.sha256(json.dumps(init_text).encode()).hexdigest()[:20]
    assert network.training_fingerprint == f"Flat {hashlib.sha256(training_text.encode()).hexdigest()[:12]}"


@pytest.mark.parametrize("overrides", [{}, {"model.module": Flat}, {"model.name": "residual"}])
def test_dual_layer_requires_bundled_mlp(overrides):
    assert get_dual_layer_name(build_small_network(overrides)) is None


@pytest.mark.parametrize(("dense_widths", "layer_name", "width"), [((5, 4), "dense1", 5), ((), "logits", 3)])
def test_dual_network_matches_primal_logits(dense_widths, layer_name, width):
    network, images = build_small_network({"model.name": "mlp", "model.dense": dense_widths}), create_images(6)
    assert get_dual_layer_name(network) == layer_name
    params, x = jax.jit(network.init_variables)(jax.random.key(0))["params"], images.reshape(6, -1)
    kernel, coefficients = params[layer_name]["kernel"], create_images(6, (width,)) / 100

    def replace_kernel(kernel):
        return {"params": params | {layer_name: params[layer_name] | {"kernel": kernel}}}

    dual_inputs = np.hstack([x @ kernel, x @ x.T, np.eye(6)])
    dual_network = create_dual_network(network, dual_inputs.shape[1:])
    actual = dual_network.compute_logits(replace_kernel(coefficients), dual_inputs)
    expected = network.compute_logits(replace_kernel(kernel + x.T @ coefficients), images)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "shape", "reference"),
    [
        ("glorot_uniform", (5, 5, 20, 50), jax.nn.initializers.glorot_uniform()),
        ("glorot_uniform", (1100, 500), jax.nn.initializers.glorot_uniform()),
        ("he_normal", (5, 5, 20, 50), jax.nn.initializers.he_normal()),
        ("lecun_normal", (300, 100), jax.nn.initializers.lecun_normal()),
        ("normal", (300, 100), jax.nn.initializers.normal(0.05)),
        ("uniform", (300, 100), lambda key, shape: jax.random.uniform(key, shape, minval=-0.01, maxval=0.01)),
    ],
)
def test_initializer_distribution_matches_jax(name, shape, reference):
    kernel = np.asarray(create_kernel_initializer(name)(jax.random.key(0), shape))
    assert kernel.std() == pytest.approx(float(reference(jax.random.key(1), shape).std()), rel=0.02)
    assert abs(kernel.mean()) < 0.03 * kernel.std()
    rows = kernel.reshape(-1, shape[-1])
    assert len(np.unique(rows, axis=0)) == len(rows), "each chunk must use a distinct key"
