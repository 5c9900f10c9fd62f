"""Creates thumbnails and saliency overlays for embedding in reports."""

import base64
import io

import numpy as np
from PIL import Image, ImageOps


def convert_to_uint8(intensities: np.ndarray) -> np.ndarray:
    """Rounds `intensities` (0-255) to uint8 and drops alpha, since decoding already composites images onto white."""
    color = intensities[..., :3]
    return color if color.dtype == np.uint8 else np.rint(color).clip(0, 255).astype(np.uint8)


def create_thumbnail(intensities: np.ndarray, max_size: int) -> Image.Image:
    """Converts (height, width, channels) `intensities` to an image with sides of at most `max_size` pixels."""
    pixels = convert_to_uint8(intensities)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    image.thumbnail((max_size, max_size))
    return image


def overlay_saliency(image: Image.Image, saliency: np.ndarray) -> Image.Image:
    """Blends non-negative `saliency`, on a purple-red-yellow colormap, over a darkened grayscale copy of `image`."""
    saliency = np.nan_to_num(np.asarray(saliency, np.float32), posinf=0)
    saliency = np.asarray(Image.fromarray(saliency).resize(image.size, Image.Resampling.BILINEAR))
    scale = np.quantile(saliency, 0.99) or saliency.max() or 1  # The 99th percentile is robust to outliers.
    mask = Image.fromarray((255 * (saliency / scale).clip(0, 1)).astype(np.uint8))
    overlay = ImageOps.colorize(mask, black="#40106a", mid="#e0402a", white="#ffe83a")
    background = image.convert("L").point(lambda intensity: intensity * 0.65).convert("RGB")
    return Image.composite(overlay, background, mask.point(lambda alpha: alpha * 0.85))


def encode_data_uri(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=88, optimize=True)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
