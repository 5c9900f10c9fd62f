import importlib.resources

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy import ndimage, special

import imgclf
from imgclf import UserError
from imgclf.models.backbones.backbone import HEAD_LAYER
from imgclf.models.backbones.hub import WeightsFile, load_weights
from imgclf.models.cpu import convolution
from imgclf.models.registry import build_network
from tests.models.tiny_backbones import NORM_TENSORS, get_norm_name, install_tiny_backbone

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def extract_features(settings, images):
    config = imgclf.load_config(None, settings)
    network = build_network(config, 2, "matmul")
    variables = load_weights(WeightsFile.from_config(config), network)
    return np.asarray(jax.jit(network.get_stages_before(-1).compute_logits)(variables, images.astype(np.float32)))


def compute_reference_vit(weights, image):
    def apply_dense(x, name):
        return x @ weights[f"{name}.weight"].reshape(-1, x.shape[1]).T + weights[f"{name}.bias"]

    def apply_norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    patches = np.array([image[:, i : i + 4, j : j + 4].ravel() for i in range(0, 16, 4) for j in range(0, 16, 4)])
    x = np.vstack([weights["embeddings.cls_token"][0], apply_dense(patches, "embeddings.patch_embeddings.projection")])
    x += weights["embeddings.position_embeddings"][0]
    for block in ("encoder.layer.0", "encoder.layer.1"):
        y = apply_norm(x, f"{block}.norm1")
        projections = [apply_dense(y, f"{block}.attention.attention.{name}") for name in ("query", "key", "value")]
        heads = zip(*(np.hsplit(projection, 2) for projection in projections), strict=True)
        y = np.hstack([special.softmax(q @ k.T / 8**0.5, 1) @ v for q, k, v in heads])
        x += apply_dense(y, f"{block}.attention.output.dense") * weights[f"{block}.layer_scale1.lambda1"]
        y = apply_dense(apply_norm(x, f"{block}.norm2"), f"{block}.mlp.fc1")
        x += apply_dense(y * special.ndtr(y), f"{block}.mlp.fc2") * weights[f"{block}.layer_scale2.lambda1"]
    x = apply_norm(x, "layernorm")
    return np.r_[x[0], x[1:].mean(0)]


def compute_reference_resnet(weights, image):
    def apply_conv_norm(x, name, stride=1):
        x = np.array(
            [
                sum(ndimage.correlate(*channel_pair, mode="constant") for channel_pair in zip(x, kernel, strict=True))
                for kernel in weights[f"{name}.weight"]
            ]
        )[:, ::stride, ::stride]
        scale, bias, mean, variance = (
            weights[f"{get_norm_name(name)}.{tensor}"][:, None, None] for tensor in NORM_TENSORS
        )
        return (x - mean) / np.sqrt(variance + 1e-5) * scale + bias

    x = ndimage.maximum_filter(apply_conv_norm(image, "conv1", 2).clip(0), (1, 3, 3), mode="nearest")[:, ::2, ::2]
    for block, stride in (("layer1.0", 1), ("layer2.0", 2)):
        if f"{block}.conv3.weight" in weights:
            y = apply_conv_norm(apply_conv_norm(x, f"{block}.conv1").clip(0), f"{block}.conv2", stride)
            y = apply_conv_norm(y.clip(0), f"{block}.conv3")
        else:
            y = apply_conv_norm(apply_conv_norm(x, f"{block}.conv1", stride).clip(0), f"{block}.conv2")
        shortcut = f"{block}.downsample.0"
        x = (y + (apply_conv_norm(x, shortcut, stride) if f"{shortcut}.weight" in weights else x)).clip(0)
    return x.mean((1, 2))


@pytest.mark.parametrize(
    ("name", "shape"), [("dinov2_small", (16, 16, 3)), ("resnet18", (16, 21, 3)), ("resnet50", (19, 16, 1))]
)
def test_backbone_features_match_numpy_reference(name, shape, monkeypatch, tmp_path):
    weights, settings = install_tiny_backbone(monkeypatch, tmp_path, name)
    images = np.random.default_rng(0).random((2, *shape))
    compute_reference = compute_reference_vit if "dino" in name else compute_reference_resnet
    expected = [compute_reference(weights, ((image - MEAN) / STD).transpose(2, 0, 1)) for image in images]
    np.testing.assert_allclose(extract_features(settings, images), expected, atol=1e-4)


@pytest.mark.parametrize(("name", "xla_layer_count"), [("resnet18", 1), ("resnet50", 2)])
def test_resnet_matmul_gradients_match_xla(name, xla_layer_count, monkeypatch, tmp_path):
    monkeypatch.setattr(convolution, "_MAX_BACKBONE_WINOGRAD_FILTERS", 8)  # The second level then uses row gathers.
    config = imgclf.load_config(None, install_tiny_backbone(monkeypatch, tmp_path, name)[1])
    matmul_network, xla_network = (build_network(config, 2, backend) for backend in ("matmul", "xla"))
    variables = load_weights(WeightsFile.from_config(config), matmul_network)
    images = np.random.default_rng(0).random((3, 27, 22, 3), np.float32)

    def compute_gradients(network):
        def compute_loss(params):
            features = network.get_stages_before(-1).compute_logits(variables | {"params": params}, images)
            return jax.numpy.sin(features).sum()

        return jax.tree.leaves(jax.jit(jax.grad(compute_loss))(variables["params"]))

    program = jax.jit(matmul_network.get_stages_before(-1).compute_logits).lower(variables, images).as_text()
    assert program.count("stablehlo.convolution") == xla_layer_count
    for actual, expected in zip(compute_gradients(matmul_network), compute_gradients(xla_network), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(("name", "grid_shape"), [("dinov2_small", (2, 4, 4, 16)), ("resnet18", (2, 4, 4, 8))])
def test_stage_slices_compose_to_full_network(name, grid_shape, monkeypatch, tmp_path):
    config = imgclf.load_config(None, install_tiny_backbone(monkeypatch, tmp_path, name)[1])
    network = build_network(config, 3, "xla")
    variables = load_weights(WeightsFile.from_config(config), network)
    head = {"kernel": np.ones(network.variable_shapes["params"][HEAD_LAYER]["kernel"].shape), "bias": np.zeros(3)}
    variables = variables | {"params": variables["params"] | {HEAD_LAYER: head}}
    images = np.random.default_rng(0).random((2, *network.input_shape), np.float32)
    suffix = network.get_stages_from(-3)
    activations = jax.jit(network.get_stages_before(2).compute_logits)(variables, images)

    assert network.backbone.block_count == 2
    assert network.backbone.reshape_activations_to_grid(activations, network.input_shape).shape == grid_shape
    assert suffix is network.get_stages_from(-3)
    assert suffix.input_shape == activations.shape[1:]
    assert set(suffix.variable_shapes["params"]) - {"pool"} == {"block2", HEAD_LAYER}
    expected = jax.jit(network.compute_logits)(variables, images)
    np.testing.assert_allclose(jax.jit(suffix.compute_logits)(variables, activations), expected, atol=1e-4)


def test_vit_uses_pixels_of_partial_patches(monkeypatch, tmp_path):
    _, settings = install_tiny_backbone(monkeypatch, tmp_path, "dinov2_small")
    images = np.zeros((2, 10, 19, 1))
    images[1, :, -1] = 1
    blank_features, border_features = extract_features(settings, images)
    assert abs(blank_features - border_features).max() > 0.01


def test_published_dinov2_matches_transformers():
    settings = {"model.name": "dinov2_small", "data.size": (56, 42)}
    try:
        WeightsFile.from_config(imgclf.load_config(None, settings))
    except UserError as error:
        pytest.skip(str(error))
    face_image = np.load(importlib.resources.files("imgclf") / "data" / "olivetti.npz")["images"][0, :56, :42]
    # Every 96th feature, from experiments/benchmarks/backbone_torch.py with transformers 5.27.
    expected = [-1.0628, 1.6411, -1.7859, 0.3169, -0.9774, 1.2343, -1.8873, 0.1933]
    np.testing.assert_allclose(
        extract_features(settings, face_image.reshape(1, 56, 42, 1) / 255)[0, ::96], expected, atol=1e-3
    )


@pytest.mark.parametrize(("name", "parameter_count"), [("resnet18", 11_689_512), ("resnet50", 25_557_032)])
def test_resnet_parameter_count_matches_published(name, parameter_count):
    assert build_network(imgclf.load_config(None, {"model.name": name}), 1000, "xla").parameter_count == parameter_count


@pytest.mark.parametrize(
    "defect", ["missing_file", "invalid_format", "missing_tensor", "shape_mismatch", "non_finite", "extra_block"]
)
def test_load_weights_rejects_invalid_file(defect, monkeypatch, tmp_path):
    weights, settings = install_tiny_backbone(monkeypatch, tmp_path, "resnet18")
    path, bias = tmp_path / "model.safetensors", weights.pop("bn1.bias")
    path.unlink()
    if defect == "invalid_format":
        path.write_text("<html>")
    elif defect != "missing_file":
        invalid_tensors = {"shape_mismatch": {"bn1.bias": bias[1:]}, "non_finite": {"bn1.bias": bias * np.nan}}
        invalid_tensors["extra_block"] = {"bn1.bias": bias, "layer1.1.bn1.bias": bias}
        save_file(weights | invalid_tensors.get(defect, {}), path)
    with pytest.raises(UserError, match=r"model\.safetensors.*model\.weights"):
        extract_features(settings, np.zeros((1, 16, 16, 3)))
