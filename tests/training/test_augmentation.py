import jax
import numpy as np
import pytest
from scipy import ndimage

from imgclf.config import load_config
from imgclf.training.augmentation import Augmentation, warp_images

IMAGES = np.random.default_rng(0).random((64, 9, 12, 2), np.float32)
RGBA_IMAGES = np.random.default_rng(0).uniform(0.4, 0.6, (64, 4, 4, 4)).astype(np.float32)
SCIPY_MODES = {"nearest": "nearest", "constant": "grid-constant", "reflect": "reflect", "wrap": "grid-wrap"}


def create_augmentation(**settings):
    return Augmentation.from_config(load_config(None, {f"augment.{name}": value for name, value in settings.items()}))


def augment_images(images, **settings):
    return np.asarray(jax.jit(create_augmentation(**settings).__call__)(jax.random.key(0), images))


@pytest.mark.parametrize("fill", SCIPY_MODES)
def test_warp_images_matches_scipy(fill):
    matrices = np.random.default_rng(1).normal(0, [[1], [1], [6]], (2, 3, 4))
    warped_images = jax.jit(warp_images, static_argnums=2)(IMAGES[:4], matrices.astype(np.float32), fill)
    center = np.array([4, 5.5])
    for image, matrix, actual in zip(IMAGES[:4], matrices.transpose(2, 0, 1), warped_images, strict=True):
        offset = center + matrix[:, 2] - matrix[:, :2] @ center
        expected = ndimage.affine_transform(image[..., 1], matrix[:, :2], offset, order=1, mode=SCIPY_MODES[fill])
        np.testing.assert_allclose(actual[..., 1], expected, atol=1e-4)


def test_affine_matrix_equals_product_of_rotation_shift_shear_zoom():
    parameters = np.array([[0.5], [-1], [1], [-0.25], [1], [-1], [1], [1]], np.float32)
    actual = create_augmentation(rotation=40, shear=10, shift=0.1, zoom=0.25).compute_matrices(parameters, 20, 40)[
        ..., 0
    ]
    angle, shear_angle = np.radians(20), np.radians(-10)
    rotation = np.array([[np.cos(angle), -np.sin(angle), 0], [np.sin(angle), np.cos(angle), 0], [0, 0, 1]])
    shift = np.array([[1, 0, 2], [0, 1, -1], [0, 0, 1]])
    shear = np.array([[1, -np.sin(shear_angle), 0], [0, np.cos(shear_angle), 0], [0, 0, 1]])
    np.testing.assert_allclose(actual, (rotation @ shift @ shear @ np.diag([1.25, 0.75, 1]))[:2], atol=1e-6)


@pytest.mark.parametrize(("setting", "axis"), [("flip_vertical", 1), ("flip_horizontal", 2)])
def test_flip_applies_with_probability_one_half(setting, axis):
    augmented_images = augment_images(IMAGES, **{setting: True})
    is_flipped = np.abs(augmented_images - np.flip(IMAGES, axis)).max((1, 2, 3)) < 1e-6
    np.testing.assert_allclose(augmented_images[~is_flipped], IMAGES[~is_flipped], atol=1e-6)
    assert 20 < is_flipped.sum() < 44


def test_brightness_scales_each_image_by_single_factor():
    factors = (augment_images(RGBA_IMAGES, brightness=0.2) / RGBA_IMAGES)[..., :3].reshape(64, -1)
    assert np.ptp(factors, axis=1).max() < 1e-5
    assert 0.8 <= factors.min() < 0.85
    assert 1.15 < factors.max() <= 1.2


def test_contrast_scales_standard_deviation_and_preserves_mean():
    original_rgb, augmented_rgb = RGBA_IMAGES[..., :3], augment_images(RGBA_IMAGES, contrast=0.5)[..., :3]
    np.testing.assert_allclose(augmented_rgb.mean((1, 2, 3)), original_rgb.mean((1, 2, 3)), atol=1e-6)
    factors = augmented_rgb.std((1, 2, 3)) / original_rgb.std((1, 2, 3))
    assert 0.5 <= factors.min() < 0.6
    assert 1.4 < factors.max() <= 1.5


@pytest.mark.parametrize("setting", ["brightness", "contrast"])
def test_color_augmentation_preserves_alpha_channel(setting):
    np.testing.assert_array_equal(augment_images(RGBA_IMAGES, **{setting: 0.5})[..., 3], RGBA_IMAGES[..., 3])
