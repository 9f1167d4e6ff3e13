import base64
import struct
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from appliance.engine.native.model import Model
from appliance.engine.native.vision import Projector, Tile
from appliance.engine.prompt import images
from appliance.engine.prompt.images import FORMATS, Picture
from appliance.protocol.errors import Problem
from tests.engine.prompt.kit import CHATML, Asker, assistant, call, result, user
from tests.engine.prompt.pictures import as_a_phone_stores, circle, encoded, image_part
from tests.fuzz.damage import CHANCE, damage
from tests.support.vision_model import vision_model


def seen(data):
    picture = Picture(data, number=1)
    return Image.frombytes("RGB", picture.size, picture.pixels())


def near(colour, expected):
    return colour == pytest.approx(expected, abs=20)


def png_header(width, height):
    """A file that claims a size, and has no pixels to match."""
    file = bytearray(base64.b64decode(encoded(Image.new("L", (1, 1)))))
    file[16:24] = struct.pack(">II", width, height)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return base64.b64encode(file).decode()


@pytest.mark.parametrize("kind", FORMATS)
def test_every_listed_format_is_read(kind):
    assert near(seen(encoded(circle("red"), kind)).getpixel((128, 128)), (255, 0, 0))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF"])
def test_a_phones_rotated_picture_is_seen_upright(kind):
    upright = Image.new("RGB", (40, 80), "blue")
    upright.paste("red", (0, 0, 40, 40))
    image = seen(as_a_phone_stores(upright, kind))
    assert image.size == (40, 80)
    assert near(image.getpixel((20, 10)), (255, 0, 0))
    assert near(image.getpixel((20, 70)), (0, 0, 255))


@pytest.mark.parametrize(
    ("image", "options", "expected"),
    [
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), {}, (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 128)), {}, (127, 127, 127)),
        (Image.new("P", (4, 4)), {"transparency": 0}, (255, 255, 255)),
        (Image.new("I;16", (4, 4), 2**15), {}, (128, 128, 128)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), {"kind": "JPEG"}, (255, 0, 0)),
    ],
)
def test_transparency_and_unusual_colour_modes_look_as_in_a_viewer(image, options, expected):
    assert near(seen(encoded(image, **options)).getpixel((1, 1)), expected)


def test_base_64_may_be_wrapped_unpadded_or_made_for_urls():
    data = encoded(circle("red"), "JPEG")
    file = base64.b64decode(data)
    for variant in (base64.encodebytes(file), base64.urlsafe_b64encode(file).rstrip(b"=")):
        assert Picture(variant.decode(), 1).digest == Picture(data, 1).digest


def jpeg_header(width, height, **options):
    """A file that claims a size, and whose data ends early."""
    file = base64.b64decode(encoded(Image.new("RGB", (16, 16)), "JPEG", **options))
    claimed = file.replace(struct.pack(">BHH", 8, 16, 16), struct.pack(">BHH", 8, height, width))
    return base64.b64encode(claimed).decode()


@pytest.mark.parametrize(
    ("size", "options"), [((16320, 12240), {}), ((8160, 6120), {"progressive": True})]
)
def test_the_largest_photos_that_phones_take_are_accepted(size, options):
    assert Picture(jpeg_header(*size, **options), 1).size == (2366, 1775)


def test_the_decoder_itself_refuses_a_jpeg_that_it_would_have_to_hold_whole(monkeypatch):
    monkeypatch.setattr(images, "MAX_COEFFICIENT_BYTES", 10**12)
    with pytest.raises(Problem, match="damaged"):
        Picture(jpeg_header(16320, 12240, progressive=True), 1).pixels()


def test_a_large_picture_is_scaled_down(monkeypatch):
    monkeypatch.setattr(images, "WORKING_PIXELS", 200)
    assert seen(as_a_phone_stores(Image.new("RGB", (100, 200)))).size == (10, 20)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: "A" * 45_000_000, "32 MiB"),
        (lambda: png_header(60_000, 60_000), "60000 by 60000"),
        (lambda: png_header(4200, 4200), "17 megapixels"),
        (lambda: jpeg_header(8160, 6120, progressive=True, subsampling=0), "26.7 megapixels"),
        (lambda: png_header(1, 5000), "1 by 5000"),
        (lambda: "é", "base 64"),
        (lambda: "", "no known format"),
        (lambda: encoded(circle("red"), "EPS"), "no known format"),
        (lambda: encoded(circle("red"), "JPEG")[:2000], "damaged"),
    ],
)
def test_a_bad_image_is_refused_with_its_number_and_the_cause(make, cause):
    with pytest.raises(Problem, match=f"Image 3 .*{cause}") as caught:
        Picture(make(), number=3).pixels()
    assert caught.value.code == "invalid_image"


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.sampled_from(FORMATS), CHANCE)
def test_a_damaged_file_gives_as_many_pixels_as_it_promised_or_a_refusal(kind, chance):
    file = damage(base64.b64decode(as_a_phone_stores(circle("red").resize((16, 8)), kind)), chance)
    try:
        picture = Picture(base64.b64encode(file).decode(), 1)
        outcome = len(picture.pixels()) == 3 * picture.size[0] * picture.size[1]
    except Problem as problem:
        outcome = problem.code == "invalid_image"
    assert outcome


@pytest.fixture(scope="module")
def projector_and_asker():
    weights, projector_file = vision_model()
    with Model(weights) as model:
        projector = Projector(projector_file, model.pointer, threads=1, gpu=False)
        template = CHATML.replace("<|im_end|>", "<end_of_utterance>")
        yield projector, Asker(template, model.vocabulary, projector)
        projector.close()


@pytest.mark.slow
@pytest.mark.parametrize("size", [(1, 1), (200, 1), (300, 700), (2400, 1700)])
def test_tiles_are_counted_rightly_without_their_pixels(projector_and_asker, size):
    projector, _ = projector_and_asker
    parts = projector.lay_out(size).parts
    assert any(isinstance(part, Tile) for part in parts)
    assert parts == projector.lay_out(size, bytes(3 * size[0] * size[1])).parts


@pytest.mark.slow
def test_prompts_share_an_images_cells_only_if_it_is_the_same_image(projector_and_asker):
    _, asker = projector_and_asker
    red, blue = (image_part(encoded(circle(colour))) for colour in ("red", "blue"))
    first = asker.prompt([user([red])])
    later = asker.prompt([user([red]), call(), result([blue])])
    assert later.tokens[: len(first.tokens)] == first.tokens
    assert len(later.images) == 2 * len(first.images) > 0
    cells = [later.tokens[span.start : span.start + span.cells] for span in later.images]
    assert sum(map(len, cells)) == sum(token < 0 for token in later.tokens)
    assert len({tile[0] for tile in cells}) == len(cells)


@pytest.mark.slow
def test_only_new_images_are_decoded_before_the_answer_starts(projector_and_asker):
    _, asker = projector_and_asker
    cut_short = image_part(encoded(circle("red"), "JPEG")[:2000])
    assert asker.refusal([user([cut_short])]).code == "invalid_image"
    assert asker.prompt([user([cut_short]), assistant("Red."), user("Sure?")]).images


@pytest.mark.slow
def test_images_count_against_the_context(projector_and_asker):
    _, asker = projector_and_asker
    items = [user([image_part(encoded(circle("red")))]), assistant("Red.")] * 50 + [user("And?")]
    assert asker.refusal(items, context=1000).code == "context_length_exceeded"
    assert 0 < len(asker.prompt(items, context=1000, truncation="auto").images) < 16
