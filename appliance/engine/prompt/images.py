"""A request's images: checked, turned upright, and given to the projector only when it is read."""

import base64
import hashlib
import io
import math
import os
import threading
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from appliance.engine.native.vision import ContextPointer, Layout, Projector, Tile
from appliance.engine.prompt.prompt import ImageSpan
from appliance.protocol.errors import Problem

DECODING_MEMORY = 256 * 2**20
"""A model with a projector is granted this much more. The limits below keep an image within it."""
# Only JPEG can be decoded at a smaller scale. WebP and AVIF take about 20 bytes a pixel.
MEGAPIXELS = {"JPEG": 210, "PNG": 17, "WEBP": 12.6, "GIF": 17, "BMP": 17, "AVIF": 12.6}
FORMATS = tuple(MEGAPIXELS)
MAX_COEFFICIENT_BYTES = 160 * 10**6
"""A JPEG of several scans is held whole, whatever the scale, with two bytes to a sample."""
MAX_BYTES = 32 * 2**20
MAX_ASPECT = 200
WORKING_PIXELS = 4_200_000
"""A larger image is scaled down to this, which is as much as projectors look at."""

_SIDEWAYS = (5, 6, 7, 8)
# A tiny file can fill hundreds of megabytes, so only one is decoded at a time.
_DECODING = threading.Lock()
# The limits above are checked instead, with a message of their own.
Image.MAX_IMAGE_PIXELS = None
# libjpeg's own limit, for the rare file that has several scans and is not progressive.
os.environ["JPEGMEM"] = f"{MAX_COEFFICIENT_BYTES // 10**6 + 16}M"


class Picture:
    """Making one reads only the file's header, so an image that is cached costs next to nothing."""

    def __init__(self, data: str, number: int) -> None:
        self._number = number
        if len(data) * 3 // 4 > MAX_BYTES:
            raise self._refusal(f"is larger than {MAX_BYTES // 2**20} MiB. Send a smaller file")
        try:
            self._file = base64.b64decode(data + "==", altchars="-_")
        except ValueError:
            raise self._refusal("is not in base 64. Send the file's bytes in base 64") from None
        self.digest = hashlib.sha256(self._file).digest()
        with self._opened() as image:
            width, height = image.size
            most = _most_megapixels(image)
            if width * height > most * 10**6 or max(image.size) > MAX_ASPECT * min(image.size):
                raise self._refusal(
                    f"is {width} by {height} pixels. Send one of at most {most:.3g} megapixels "
                    f"({MEGAPIXELS['JPEG']} as a JPEG that is not progressive), and at most "
                    f"{MAX_ASPECT} times as long as it is wide"
                )
            # The base class reads what the header gave. PNG's own method would decode the pixels.
            self._orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        scale = min(1, math.sqrt(WORKING_PIXELS / (width * height)))
        self._stored_size = (round(width * scale), round(height * scale))
        sideways = self._orientation in _SIDEWAYS
        self.size = self._stored_size[::-1] if sideways else self._stored_size

    def pixels(self) -> bytes:
        """RGB, upright and of `size`. Of an animation, the first frame."""
        with _DECODING, self._opened() as image:
            image.draft("RGB", self._stored_size)
            flat = _flattened(image).resize(self._stored_size, reducing_gap=3)
            flat.info = {}
            if self._orientation:
                flat.getexif()[ExifTags.Base.Orientation] = self._orientation
            return ImageOps.exif_transpose(flat).tobytes()

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        try:
            with Image.open(io.BytesIO(self._file), formats=FORMATS) as image:
                yield image
        except Problem:
            raise
        except UnidentifiedImageError:
            raise self._refusal(f"is of no known format. Send {', '.join(FORMATS)}") from None
        except Exception:  # Decoders raise errors of many kinds.
            raise self._refusal("is damaged or cut short. Send the whole file") from None

    def _refusal(self, fault: str) -> Problem:
        return Problem("invalid_image", f"Image {self._number} {fault}.", param="input")


class PlacedPicture:
    """A picture as one projector cuts it up."""

    def __init__(self, picture: Picture, projector: Projector) -> None:
        self.picture = picture
        self._projector = projector
        self._parts = projector.lay_out(picture.size).parts
        self._last_tile = max(i for i, part in enumerate(self._parts) if isinstance(part, Tile))
        self._with_pixels: Layout | None = None

    def append_to(self, tokens: list[int], spans: list[ImageSpan]) -> None:
        for index, part in enumerate(self._parts):
            if isinstance(part, Tile):
                evaluate = partial(self._evaluate, index)
                spans.append(ImageSpan(len(tokens), part.cells, part.positions, evaluate))
                seed = hashlib.shake_128(self.picture.digest + index.to_bytes(4))
                tokens += (~(n >> 1) for n in array("I", seed.digest(4 * part.cells)))
            else:
                tokens += part

    def _evaluate(self, part: int, context: ContextPointer, sequence: int, position: int) -> None:
        layout = self._with_pixels or self._projector.lay_out(
            self.picture.size, self.picture.pixels()
        )
        self._with_pixels = layout if part < self._last_tile else None
        self._projector.evaluate(layout, part, context, sequence, position)


def _most_megapixels(image: Image.Image) -> float:
    if not isinstance(image, JpegImageFile):  # A phone's JPEG may go by the name MPO.
        return MEGAPIXELS[image.format or ""]
    if not image.info.get("progressive"):
        return MEGAPIXELS["JPEG"]
    samples = [across * down for _, across, down, _ in image.layer]
    return MAX_COEFFICIENT_BYTES / 10**6 / (2 * sum(samples) / max(samples))


def _flattened(image: Image.Image) -> Image.Image:
    """What is transparent becomes white, as on a page."""
    if image.mode.startswith("I"):  # Converting would clip 16-bit grey instead of scaling it.
        image = image.point(lambda level: level / 256).convert("L")
    if not image.has_transparency_data:
        return _in_mode(image, "RGB")
    layer = _in_mode(image, "RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    """Converting always copies, and a copy can be 68 MB."""
    return image if image.mode == mode else image.convert(mode)
