"""Decode one image file to the pixels that a store keeps."""

import io
import warnings

import numpy as np
from PIL import Image, ImageOps

RESIZE = "centre-crop, lanczos"
MAX_FILE_BYTES = 256 * 2**20
MAX_PIXELS = 120_000_000
# Pillow warns from a lower limit than this, which is checked before any pixel is decoded.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

_TOO_LARGE = f"more than {MAX_PIXELS:,} pixels"
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm"),
    # These are not decoded, but a user must hear that their pictures were left out.
    *(".heic", ".heif", ".avif", ".jp2", ".jxl", ".dcm", ".dng", ".cr2", ".nef", ".svg"),
    *(".cr3", ".arw", ".raf", ".orf", ".rw2"),
)


def looks_like_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def decode(data: bytes, size: int) -> np.ndarray:
    """uint8 [size, size, channel], upright, with one channel if the image has no colour."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise ValueError(_TOO_LARGE) from None
    except Image.UnidentifiedImageError:
        raise ValueError(f"not an image in one of the formats {', '.join(_FORMATS)}") from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(_TOO_LARGE)
    # A JPEG decodes at 1/2, 1/4 or 1/8 scale far faster; twice the target keeps the detail.
    image.draft(None, (2 * size, 2 * size))
    ImageOps.exif_transpose(image, in_place=True)
    return fitted(image, size)


def fitted(image: Image.Image, size: int) -> np.ndarray:
    image = ImageOps.fit(_eight_bit(image), (size, size), Image.Resampling.LANCZOS)
    pixels = np.asarray(image).reshape(size, size, -1)
    return pixels[..., :1] if (pixels == pixels[..., :1]).all() else pixels


def _eight_bit(image: Image.Image) -> Image.Image:
    """As mode L or RGB. Pillow's own conversion would clip deep images and ignore alpha."""
    if image.mode.startswith("I") or image.mode == "F":
        values, top = np.asarray(image), 1 if image.mode == "F" else 65535
        if image.mode == "I" and image.format == "TIFF" and 0 < values.max() < 256:
            raise ValueError(
                "it has 32-bit pixels that are all under 256, so their scale is unknown"
            )
        if not 0 <= values.min() <= values.max() <= top:
            raise ValueError(f"pixel values lie outside 0 to {top}, so their scale is unknown")
        return Image.fromarray((values * (255 / top)).round().astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("L" if image.mode in ("1", "L") else "RGB")
