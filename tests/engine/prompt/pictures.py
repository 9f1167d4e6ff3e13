"""Images drawn for the tests."""

import base64
import io

from PIL import ExifTags, Image, ImageDraw


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return base64.b64encode(file.getvalue()).decode()


def circle(colour):
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse((32, 32, 224, 224), fill=colour)
    return image


def as_a_phone_stores(upright, kind="JPEG", **options):
    """On its side, with a note to turn it."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encoded(upright.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, **options)


def image_part(data):
    return {"type": "image", "data": data}
