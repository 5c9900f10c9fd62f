"""Random augmentations of the kinds that are applied offline, for the augmented-copy benchmark."""

import io

import numpy as np
from PIL import Image, ImageEnhance, ImageOps


def mirror_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return ImageOps.flip(image) if rng.integers(2) else ImageOps.mirror(image)


def rotate_right_angle(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return image.rotate(90 * int(rng.integers(1, 4)), expand=True)


def rotate_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Rotates by any angle with black padding, and enlarges the canvas in 30% of the calls."""
    return image.rotate(rng.uniform(0, 360), Image.Resampling.BILINEAR, expand=rng.random() < 0.3)


def crop_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Removes up to 20% from each side independently, and restores the size in half of the calls."""
    left, top, right, bottom = (rng.uniform(0, 0.2, 4) * (image.size * 2)).round()
    cropped = image.crop((left, top, image.width - right, image.height - bottom))
    return cropped.resize(image.size) if rng.random() < 0.5 else cropped


def change_intensity(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    image = ImageEnhance.Brightness(image).enhance(rng.uniform(0.7, 1.3))
    return ImageEnhance.Contrast(image).enhance(rng.uniform(0.7, 1.3))


def add_noise(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    pixels = np.asarray(image)
    return Image.fromarray((pixels + rng.normal(0, rng.uniform(3, 15), pixels.shape)).clip(0, 255).astype(np.uint8))


def combine_augmentations(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Applies two to five different augmentations."""
    augmentations = (crop_image, mirror_image, rotate_image, change_intensity, add_noise)
    for index in sorted(rng.choice(len(augmentations), rng.integers(2, 6), replace=False)):
        image = augmentations[index](image, rng)
    return image


AUGMENTATIONS = {
    "Mirrored": mirror_image,
    "Right angle": rotate_right_angle,
    "Any angle": rotate_image,
    "Cropped": crop_image,
    "Intensity": change_intensity,
    "Noise": add_noise,
    "Combined": combine_augmentations,
}


def create_copy(image: Image.Image, augmentation_name: str, rng: np.random.Generator) -> Image.Image:
    """Returns `image` after one of `AUGMENTATIONS` and JPEG compression."""
    file = io.BytesIO()
    AUGMENTATIONS[augmentation_name](image, rng).save(file, "JPEG", quality=90)
    return Image.open(file).convert(image.mode)
