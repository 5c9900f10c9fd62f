import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from imgclf.models.cpu import convolution
from imgclf.models.cpu.conv_block import FusedConvBlock
from imgclf.models.layers import ACTIVATIONS, ConvBlock


def apply_reference_block(block, params, x):
    y = jax.lax.conv_general_dilated(
        x, params["kernel"], (block.stride,) * 2, block.padding.upper(), dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    if block.batch_norm:
        y = (y - y.mean((0, 1, 2))) / jnp.sqrt(y.var((0, 1, 2)) + 1e-5) * params["norm"]["scale"]
    y = ACTIVATIONS[block.activation](y + params.get("norm", params)["bias"])
    window = (1, 2, 2, 1)
    if block.pool == "max":
        return jax.lax.reduce_window(y, -np.inf, jax.lax.max, window, window, "VALID")
    return jax.lax.reduce_window(y, 0.0, jax.lax.add, window, window, "VALID") / 4 if block.pool == "average" else y


def assert_block_matches_reference(block, x, rng):
    shapes = jax.eval_shape(lambda: block.init(jax.random.key(0), x, True))
    variables = jax.tree.map(lambda leaf: rng.normal(0, 0.2, leaf.shape).astype(np.float32), shapes)

    def apply_block(params, x):
        return block.apply({**variables, "params": params}, x, True, mutable=["batch_stats"])[0]

    def compute_output_and_gradients(function):
        y, pullback = jax.vjp(function, variables["params"], x)
        return y, pullback(jnp.sin(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    functions = apply_block, functools.partial(apply_reference_block, block)
    actual, expected = jax.jit(lambda: [compute_output_and_gradients(function) for function in functions])()
    for actual_leaf, expected_leaf in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, atol=3e-5 * max(1, np.abs(expected_leaf).max()))


# With 8 channels, overlapping windows select Winograd. Other cases select row gathers, or im2col if those are disabled.
@pytest.mark.parametrize(("channel_count", "allow_gather"), [(2, False), (2, True), (8, True)])
@pytest.mark.parametrize(
    ("height", "width", "kernel_size", "stride", "padding", "pool", "batch_norm", "activation"),
    [
        (12, 12, 5, 1, "valid", "max", False, "tanh"),
        (8, 8, 3, 1, "same", "max", False, "relu"),
        (9, 13, 3, 1, "valid", "max", False, "sigmoid"),
        (7, 10, 2, 1, "same", "max", False, "identity"),
        (11, 9, 4, 1, "same", "none", False, "relu"),
        (10, 11, 4, 1, "valid", "max", False, "relu"),
        (7, 5, 1, 1, "same", "max", False, "relu"),
        (9, 8, 6, 1, "same", "average", False, "tanh"),
        (12, 9, 7, 1, "same", "max", False, "relu"),
        (13, 15, 11, 1, "valid", "none", False, "identity"),
        (9, 10, 2, 2, "same", "max", False, "relu"),
        (14, 11, 5, 2, "same", "max", False, "relu"),
        (13, 16, 4, 2, "valid", "none", False, "relu"),
        (15, 17, 7, 3, "same", "none", False, "relu"),
        (16, 13, 11, 2, "same", "none", False, "relu"),
        (13, 15, 3, 2, "same", "max", False, "relu"),
        (14, 11, 2, 3, "valid", "none", False, "relu"),
        (9, 7, 3, 1, "same", "max", False, "gelu"),
        (7, 9, 5, 1, "same", "max", True, "relu"),
        (8, 6, 3, 2, "same", "none", True, "tanh"),
        (6, 8, 3, 1, "valid", "max", True, "gelu"),
        (2, 3, 3, 1, "same", "average", True, "relu"),
    ],
)
def test_fused_block_matches_lax(
    monkeypatch, channel_count, allow_gather, height, width, kernel_size, stride, padding, pool, batch_norm, activation
):
    if not allow_gather:
        monkeypatch.setattr(convolution, "_MAX_GATHERED_PIXELS", 0)
    rng = np.random.default_rng(0)
    block = FusedConvBlock(3, kernel_size, stride, padding, pool, batch_norm, activation, "normal")
    assert_block_matches_reference(block, rng.normal(size=(3, height, width, channel_count)).astype(np.float32), rng)


@pytest.mark.parametrize("channel_count", [2, 8])
def test_batch_norm_matches_flax_for_negative_scales(channel_count):
    rng = np.random.default_rng(0)
    x = rng.normal(1, 1, (4, 7, 6, channel_count)).astype(np.float32)
    blocks = [
        block_class(4, 3, 1, "same", "max", True, "tanh", "normal") for block_class in (FusedConvBlock, ConvBlock)
    ]
    variables = jax.jit(blocks[0].init, static_argnums=2)(jax.random.key(0), x, False)
    variables["params"]["norm"]["scale"] = np.float32([1, -1, 0.5, -2])

    def compute_updates_and_output(block):
        updates = block.apply(variables, x, True, mutable=["batch_stats"])[1]
        return updates, block.apply(variables | updates, x, False)

    actual, expected = jax.jit(lambda: list(map(compute_updates_and_output, blocks)))()
    for actual_leaf, expected_leaf in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, atol=1e-5)


@pytest.mark.parametrize("block_class", [FusedConvBlock, ConvBlock])
def test_max_pool_gradient_matches_lax_for_ties(block_class):
    block = block_class(3, 1, 1, "same", "max", False, "identity", "normal")
    assert_block_matches_reference(block, np.ones((2, 5, 4, 1), np.float32), np.random.default_rng(0))
