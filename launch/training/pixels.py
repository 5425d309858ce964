"""An image file as a viewer shows it. Pillow decodes it."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from layerwise.errors import LayerwiseError
from layerwise.files import reason
from layerwise.launch.models import zoo
from layerwise.launch.training.image_files import damaged

# Pillow also knows formats that are no pictures, and EPS, for which it would run a program.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000", "TGA")
_WHITE = {"I": 65535, "F": 1}  # by the first letter of a mode that has more than 8 bits
_OVERSHOOT = 0.02  # of white: what resampling leaves in float images
_TWELVE_BITS = 4095
_SAMPLES = 64


def _pillow(module: str = "Image") -> Any:
    return zoo.require(f"PIL.{module}", "Reading image files")


@functools.cache
def formats() -> dict[str, str]:
    """By file extension, those that this Pillow reads."""
    pillow = _pillow()
    return {
        end: name for end, name in pillow.registered_extensions().items() if name in _FORMATS and name in pillow.OPEN
    }


def _open(path: str) -> Any:
    return _pillow().open(path, formats=list(dict.fromkeys(formats().values())))


def read_image(path: str, white: float | None = None) -> Any:
    """Upright, in 8-bit RGB, over a white background. `white` is that colour's value in images of more bits."""
    try:
        with _open(path) as stored:
            image = _pillow("ImageOps").exif_transpose(stored)
        if image.mode[0] in _WHITE:
            image = _in_eight_bits(image, path, white)
        return _over_white(image, path) if image.has_transparency_data else image.convert("RGB")
    except LayerwiseError:
        raise
    except _pillow().DecompressionBombError as error:
        limit = 2 * _pillow().MAX_IMAGE_PIXELS
        raise LayerwiseError(f"The image {path} is over the limit of {limit:,} pixels. Scale it down.") from error
    except (PermissionError, FileNotFoundError) as error:
        raise LayerwiseError(f"Cannot read {path}: {reason(error)}.") from error
    except Exception as error:  # each decoder has its own kinds
        raise damaged(Path(path), zoo.summary(error)) from error


def _in_eight_bits(image: Any, path: str, white: float | None) -> Any:
    """Pillow's own conversion would clip at 255."""
    values = np.asarray(image, np.float32)
    if not np.isfinite(values).all():
        raise LayerwiseError(f"The image {path} holds NaN or infinite pixels. Fill them in.")
    if white is None:
        white = _WHITE[image.mode[0]]
        if values.min() < -_OVERSHOOT * white or values.max() > (1 + _OVERSHOOT) * white:
            raise LayerwiseError(
                f"The image {path} has values from {values.min():g} to {values.max():g}, outside the usual 0 to "
                f"{white}. Give the value of white, as in --white {max(values.max(), white):g}. Below 0 is black."
            )
    return _pillow().fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _over_white(image: Any, path: str) -> Any:
    pillow, layer = _pillow(), image.convert("RGBA")
    flat = pillow.alpha_composite(pillow.new("RGBA", layer.size, "white"), layer).convert("RGB")
    if flat.getextrema() == ((255, 255),) * 3 and layer.getextrema() != ((255, 255),) * 4:
        raise LayerwiseError(
            f"The image {path} is only white and transparent, so it is blank on a white background. Save it with a "
            "background, or without its alpha channel."
        )
    return flat


def check_depth(paths: Sequence[str]) -> None:
    """Cameras and scanners store 8 to 12 bits in 16, and do not say so. Read as 16, such images are nearly black."""
    brightest: dict[str, int] = {}
    for path in paths[:: len(paths) // _SAMPLES + 1]:
        try:
            with _open(path) as image:
                if image.mode[0] == "I":
                    brightest[path] = int(np.asarray(image).max())
        except Exception:  # `read_image` will say what is wrong with it
            continue
    if 0 < (top := max(brightest.values(), default=0)) <= _TWELVE_BITS:
        raise LayerwiseError(
            f"The 16-bit images, such as {next(iter(brightest))}, reach only {top} of 65535, so they would be nearly "
            f"black. Give the value of white, as in --white {max(255, 2 ** top.bit_length() - 1)}."
        )
