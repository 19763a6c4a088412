"""This module decodes a row's images, and resizes them as Qwen's processors in transformers do."""

import base64
import binascii
import contextlib
import io
import math
import os
import re
import struct
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageOps, UnidentifiedImageError

from rankherd._data.text_files import Row
from rankherd._hosts.channel import InputError
from rankherd._hosts.pinned import original, pinned

_MAX_SOURCE_PIXELS = 1 << 27
_MAX_ASPECT_RATIO = 200
# Only these formats are accepted. Pillow supports more, but it passes some of the others to
# external programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
# These are the keys under which `datasets`, verl and OpenAI's format store an image in a dict.
_SOURCE_KEYS = ("bytes", "image", "path", "url", "image_url")
# This pattern matches a PNG, JPEG, GIF or WebP file that is encoded in base64.
_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|R0lGOD|UklGR)[A-Za-z0-9+/=\s]{40,}")

# Pillow warns above MAX_IMAGE_PIXELS, and refuses an image only above twice that value.
Image.MAX_IMAGE_PIXELS = _MAX_SOURCE_PIXELS // 2
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


class Vision(NamedTuple):
    token_side: int
    """The side length, in pixels, of the square that one image token covers."""
    min_pixels: int
    max_pixels: int
    start_token: int
    image_token: int
    end_token: int


class Grid(NamedTuple):
    """A Grid is the size of an image, measured in tokens."""

    rows: int
    columns: int


def grid_for(height: int, width: int, vision: Vision) -> Grid:
    """Returns the grid to resize an image to, as Qwen's `smart_resize` does.

    Each side is rounded to whole tokens. If the result breaks min_pixels or max_pixels, the image
    is scaled to fit instead.
    """
    side = vision.token_side
    rows, columns = round(height / side), round(width / side)
    if rows * columns * side**2 > vision.max_pixels:
        shrink = math.sqrt(height * width / vision.max_pixels)
        return Grid(*(max(1, math.floor(size / shrink / side)) for size in (height, width)))
    if rows * columns * side**2 < vision.min_pixels:
        grow = math.sqrt(vision.min_pixels / (height * width))
        return Grid(*(math.ceil(size * grow / side) for size in (height, width)))
    return Grid(rows, columns)


def _with_image_limits(vision: Vision, image: dict[str, Any]) -> Vision:
    """Returns `vision` with the image's own pixel limits (a verl feature), clamped to the job's."""

    def limit(key: str, default: int) -> int:
        own = image.get(key)
        if isinstance(own, int | float) and 1 <= own < math.inf:
            return min(max(int(own), vision.min_pixels), vision.max_pixels)
        return default

    most = limit("max_pixels", vision.max_pixels)
    return vision._replace(
        max_pixels=most, min_pixels=min(most, limit("min_pixels", vision.min_pixels))
    )


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    # Errors are ignored because damaged EXIF data is common, and Pillow has already rotated the
    # pixels by the time that it fails on another tag.
    with contextlib.suppress(SyntaxError, ValueError, TypeError, AttributeError, struct.error):
        ImageOps.exif_transpose(image, in_place=True)
    return image


class RowImage:
    """A RowImage is one image of a data row, or of a message, in which case `row` is None.

    `source` is the value from the data: bytes, a path, a data: URL, or a dict that holds one. A
    message comes from another process, and may not name a file.
    """

    def __init__(
        self,
        place: str,
        source: Any,
        vision: Vision,
        row: Row | None = None,
        locate: Callable[[Path], Path] = pinned,
    ) -> None:
        self._place = place
        self._vision = _with_image_limits(vision, source) if isinstance(source, dict) else vision
        while isinstance(source, dict):
            source = next((source[key] for key in _SOURCE_KEYS if source.get(key)), None)
        if not source or not isinstance(source, bytes | str):
            raise InputError(f"{self._place} has neither bytes nor a path")
        found = source if isinstance(source, bytes) else self._parse(source, row)
        self._source = locate(found) if isinstance(found, Path) else found

    def grid(self) -> Grid:
        """Returns the image's grid from its header alone, without decoding the pixels.

        Rows and columns may be swapped if the image's EXIF data says to rotate it.
        """
        with self._opened() as image:
            return grid_for(image.height, image.width, self._vision)

    def decode(self) -> tuple[Grid, bytes]:
        with self._opened() as image:
            upright = _upright(image).convert("RGB")
        grid = grid_for(upright.height, upright.width, self._vision)
        size = (grid.columns * self._vision.token_side, grid.rows * self._vision.token_side)
        return grid, upright.resize(size, Image.Resampling.BICUBIC).tobytes()

    def _parse(self, text: str, row: Row | None) -> Path | bytes:
        if text.startswith("data:"):
            try:
                return base64.b64decode(text.partition(",")[2])
            except (binascii.Error, ValueError) as error:
                raise InputError(f"{self._place} is not valid base64: {error}") from error
        if row is None:
            raise InputError(f"{self._place} must be a data: URL, as in data:image/png;base64,...")
        if text.startswith(("http://", "https://")):
            raise InputError(f"{self._place} is a URL; download it, and give its path or its bytes")
        if _BASE64.fullmatch(text):
            raise InputError(
                f"{self._place} looks like base64; put data:image/png;base64, before it"
            )
        return original(row.file).parent / os.path.expanduser(text.removeprefix("file://"))

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        source = self._source
        name = f"{self._place}, {str(source)[:300]}," if isinstance(source, Path) else self._place
        try:
            if isinstance(source, Path) and not source.is_file():
                raise InputError(
                    f"{name} is not a file here; a path counts from the data file's folder, and "
                    "the job's nodes must see it"
                )
            # Pillow gets a file object and not a path. Given a path, it memory-maps an uncompressed
            # TIFF, and scrambles the pixels if that TIFF is stored rotated.
            with (
                source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file,
                Image.open(file, formats=_FORMATS) as image,
            ):
                if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
                    raise InputError(
                        f"{name} is {image.width} x {image.height}, and one side may be at most "
                        f"{_MAX_ASPECT_RATIO} times the other"
                    )
                yield image
        except UnidentifiedImageError as error:
            raise InputError(f"{name} is in none of the formats {', '.join(_FORMATS)}") from error
        except Image.DecompressionBombError as error:
            raise InputError(f"{name} has over {_MAX_SOURCE_PIXELS} pixels") from error
        except (OSError, ValueError, SyntaxError, EOFError) as error:
            raise InputError(f"{name} cannot be read: {error}") from error
