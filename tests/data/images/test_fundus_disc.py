import numpy as np
import pytest
from helpers import make_image
from PIL import Image, ImageDraw, ImageOps

from tta_bench.data.images.fundus_disc import locate_disc
from tta_bench.data.images.preprocess import Preprocessing, preprocess_image
from tta_bench.data.images.synthetic_fundus import Camera, draw_fundus

WIDTH, HEIGHT = 900, 600
WHOLE_DISC = (150, 30, 690, 570)
DISC_BOXES = {"whole": WHOLE_DISC, "truncated": (90, -60, 810, 660), "truncated-once": (120, -110, 790, 560)}


def draw_photograph(disc_box=WHOLE_DISC, background=0):
    left, top, right, bottom = disc_box
    size = right - left, bottom - top
    # The margin keeps the generator's own black corners out of the disc.
    retina = draw_fundus(1, Camera(noise=0), 192, np.random.default_rng(0)).resize(size, box=(4, 4, 188, 188))
    mask = Image.new("L", size)
    ImageDraw.Draw(mask).ellipse((0, 0, size[0] - 1, size[1] - 1), fill=255)
    image = Image.fromarray(np.broadcast_to(background, (HEIGHT, WIDTH, 3)).astype(np.uint8))
    image.paste(retina, (left, top), mask)
    return image


def add_caption(image):
    ImageDraw.Draw(image).text((5, 5), "ID 00000\nOS 45", fill="white", font_size=24)
    return image


def add_label_block(image):
    ImageDraw.Draw(image).rectangle((0, 0, 70, 60), fill="white")
    return image


def add_frame(image, width, inset=0):
    ImageDraw.Draw(image).rectangle((inset, inset, WIDTH - 1 - inset, HEIGHT - 1 - inset), outline="white", width=width)
    return image


def add_caption_bar(image, border, color):
    image = ImageOps.expand(image, border, color)
    if border[3]:
        ImageDraw.Draw(image).text((200, image.height - 50), "ID 00000 OS 45", fill="gray", font_size=30)
    return image


VARIANTS = {
    "background-8": lambda box: draw_photograph(box, 8),
    "background-16": lambda box: draw_photograph(box, 16),
    "background-128": lambda box: draw_photograph(box, 128),
    "background-255": lambda box: draw_photograph(box, 255),
    "background-blue": lambda box: draw_photograph(box, (0, 0, 120)),
    "noise": lambda box: draw_photograph(box, np.random.default_rng(0).normal(6, 5, (HEIGHT, WIDTH, 3)).clip(0)),
    "caption": lambda box: add_caption(draw_photograph(box)),
    "label-block": lambda box: add_label_block(draw_photograph(box)),
    "frame": lambda box: add_frame(draw_photograph(box), 1),
    "page-margin": lambda box: ImageOps.expand(draw_photograph(box), 45, "white"),
    "bottom-bar": lambda box: add_caption_bar(draw_photograph(box), (0, 0, 0, 70), "white"),
    "top-bar": lambda box: add_caption_bar(draw_photograph(box), (0, 53, 0, 0), "navy"),
    "side-bar": lambda box: add_caption_bar(draw_photograph(box), (0, 0, 150, 0), "gray"),
    "white-bar-on-gray": lambda box: add_caption_bar(draw_photograph(box, 128), (0, 0, 0, 70), "white"),
    "black-bar-on-white": lambda box: add_caption_bar(draw_photograph(box, 255), (0, 0, 0, 70), "black"),
    "black-padding": lambda box: ImageOps.expand(draw_photograph(box), 45, "black"),
}


def assert_box_close(actual, expected, tolerance=0.01):
    assert actual == pytest.approx(expected, abs=tolerance * (expected[2] - expected[0]))


@pytest.mark.parametrize("disc_box", DISC_BOXES.values(), ids=DISC_BOXES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_preprocessed_variant_matches_clean_image(tmp_path, variant, disc_box):
    draw_photograph(disc_box).save(tmp_path / "clean.jpg", quality=92)
    VARIANTS[variant](disc_box).save(tmp_path / "variant.jpg", quality=92)
    expected = preprocess_image(tmp_path / "clean.jpg", "fundus", 112).astype(int)
    for full_decode in (False, True):
        preprocessing = Preprocessing(recipe="fundus", size=112, crop="disc", full_decode=full_decode)
        assert np.abs(preprocessing(str(tmp_path / "variant.jpg")) - expected).mean() < 3


@pytest.mark.parametrize(
    "disc_box",
    [*DISC_BOXES.values(), (250, 20, 650, 580), (700, 400, 820, 520), (0, -150, 900, 750)],
    ids=[*DISC_BOXES, "squashed", "small", "full-width"],
)
@pytest.mark.parametrize("background", [0, 255])
def test_box_is_visible_part_of_disc(disc_box, background):
    expected = np.clip(disc_box, 0, [WIDTH, HEIGHT] * 2).tolist()
    assert_box_close(locate_disc(draw_photograph(disc_box, background)).box, expected)


@pytest.mark.parametrize("inset", [0, 8])
@pytest.mark.parametrize("width", [1, 4, 8, 12, 16])
def test_frame_of_any_width_is_ignored(width, inset):
    assert_box_close(locate_disc(add_frame(draw_photograph(), width, inset)).box, WHOLE_DISC)


def test_notch_is_ignored():
    image = draw_photograph()
    ImageDraw.Draw(image).rectangle((680, 280, 730, 320), fill=(150, 80, 40))
    assert_box_close(locate_disc(image).box, WHOLE_DISC)


def test_underexposed_disc_is_located():
    assert_box_close(locate_disc(draw_photograph().point(lambda value: value // 16)).box, WHOLE_DISC)


def test_unlit_side_of_disc_is_included():
    illumination = np.interp(np.arange(WIDTH), [260, 600], [0, 1])[:, None]
    image = Image.fromarray((np.asarray(draw_photograph()) * illumination).astype(np.uint8))
    assert_box_close(locate_disc(image).box, WHOLE_DISC)


@pytest.mark.parametrize("crop_box", [WHOLE_DISC, (190, 70, 650, 530), (280, 160, 560, 440)])
def test_tight_crop_is_unchanged(crop_box):
    image = draw_photograph().crop(crop_box)
    assert_box_close(locate_disc(image).box, (0, 0, *image.size))


@pytest.mark.parametrize(
    "image",
    [
        Image.new("RGB", (300, 200), "black"),
        Image.new("RGB", (300, 200), "white"),
        make_image(0),
        make_image(0, size=1),
    ],
    ids=["black", "white", "noise", "one-pixel"],
)
def test_image_without_disc_is_kept_whole(image):
    assert locate_disc(image).box == (0, 0, *image.size)


def test_bright_optic_disc_on_dim_side_is_not_cut():
    illumination = np.interp(np.arange(WIDTH), [230, 400], [0.1, 1])[:, None]
    image = Image.fromarray((np.asarray(draw_photograph()) * illumination).astype(np.uint8))
    ImageDraw.Draw(image).rounded_rectangle((215, 255, 275, 345), 10, fill=(240, 205, 140))
    assert_box_close(locate_disc(image).box, WHOLE_DISC)


def test_faint_glare_ring_is_excluded():
    glare = Image.new("RGB", (WIDTH, HEIGHT))
    ImageDraw.Draw(glare).ellipse((125, 5, 715, 595), fill=(22, 22, 22))
    assert_box_close(locate_disc(draw_photograph(background=np.asarray(glare))).box, WHOLE_DISC)
