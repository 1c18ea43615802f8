import io
import itertools

import numpy as np
import pytest
from helpers import make_image
from PIL import Image, ImageChops, ImageDraw, ImageOps
from scipy.ndimage import gaussian_filter

from tta_bench.data.images import near_duplicates
from tta_bench.data.images.near_duplicates import SIGNATURE_BYTES, compute_signature, find_near_duplicate_pairs
from tta_bench.data.images.synthetic_fundus import CAMERAS, draw_fundus


def compute_signatures(images):
    return np.stack([compute_signature(image) for image in images])


def recompress(image, quality, draft_size=None):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    decoded = Image.open(buffer)
    decoded.draft("RGB", draft_size)
    return decoded


def draw_wide_fundus(seed):
    return draw_fundus(0.5, CAMERAS[3], 400, np.random.default_rng(seed))


def draw_ultrasound(seed):
    """Return speckle in a sector, with the text that a scanner prints on every image."""
    speckle = gaussian_filter(np.random.default_rng(seed).normal(90, 250, (400, 560)), 3)
    mask = Image.new("L", (560, 400))
    ImageDraw.Draw(mask).pieslice((-100, -380, 660, 390), 45, 135, fill=255)
    image = ImageChops.multiply(Image.fromarray(speckle.clip(0, 255).astype(np.uint8)), mask)
    ImageDraw.Draw(image).text((5, 5), "ABDOMEN 3.5 MHz\nGAIN 60", fill=255, font_size=20)
    return image.convert("RGB")


def draw_sketch(seed):
    image = Image.new("RGB", (560, 400), "white")
    ImageDraw.Draw(image).line(np.random.default_rng(seed).integers(0, 400, 24).tolist(), fill="black", width=3)
    return image


COPY_FUNCTIONS = {
    "lossless": lambda image: image.copy(),
    "gray": lambda image: image.convert("L"),
    "recompressed": lambda image: recompress(image, 60),
    "reduced-decoding": lambda image: recompress(image, 90, (100, 100)),
    "downscaled": lambda image: recompress(image.resize((280, 200)), 80),
    "upscaled": lambda image: image.resize((1400, 1000)),
    "squashed": lambda image: image.resize((224, 224)),
    "center-crop": lambda image: ImageOps.fit(image, (256, 256)),
}


@pytest.mark.parametrize("draw_image", [draw_wide_fundus, draw_ultrasound, draw_sketch])
@pytest.mark.parametrize("copy_name", COPY_FUNCTIONS)
def test_copy_matches_its_original_only(draw_image, copy_name):
    originals = [draw_image(seed) for seed in range(4)]
    copies = map(COPY_FUNCTIONS[copy_name], reversed(originals))
    actual = find_near_duplicate_pairs(compute_signatures(originals), compute_signatures(copies))
    assert actual.tolist() == [[0, 3], [1, 2], [2, 1], [3, 0]]


def test_copy_with_other_black_borders_matches():
    original = draw_wide_fundus(0)
    signatures = compute_signatures([original, ImageOps.expand(original, (0, 30, 100, 70))])
    assert find_near_duplicate_pairs(signatures).tolist() == [[0, 1]]


@pytest.mark.parametrize("size", [16, 32, 96])
def test_distinct_synthetic_images_do_not_match(size):
    images = [draw_fundus(0, CAMERAS[2], size, np.random.default_rng(seed)) for seed in range(150)]
    images += [make_image(seed, size=size) for seed in range(50)]
    assert len(find_near_duplicate_pairs(compute_signatures(images))) == 0


def test_other_exposures_of_one_eye_do_not_match():
    image = draw_wide_fundus(0)
    exposures = [image, ImageOps.mirror(image), image.rotate(4), image.point(lambda value: 0.8 * value)]
    assert len(find_near_duplicate_pairs(compute_signatures(exposures))) == 0


@pytest.mark.parametrize("noise_level", [0, 0.5, 3])
def test_blank_frames_with_same_outline_do_not_match(noise_level):
    radii = np.hypot(*np.meshgrid(*[np.linspace(-1, 1, 256)] * 2))
    noises = np.random.default_rng(0).normal(0, noise_level, (3, 256, 256))
    frames = [Image.fromarray(((40 - 20 * radii**2 + noise) * (radii < 1)).astype(np.uint8)) for noise in noises]
    frames = frames if noise_level else [Image.new("L", (256, 256), level) for level in (0, 0, 1, 128, 129)]
    assert len(find_near_duplicate_pairs(compute_signatures(frames))) == 0


@pytest.mark.parametrize("block_size", [1, 3, 512])
def test_pairs_do_not_depend_on_block_size(monkeypatch, block_size):
    monkeypatch.setattr(near_duplicates, "_BLOCK_SIZE", block_size)
    seeds = np.random.default_rng(0).integers(0, 8, 20)
    signatures = compute_signatures(make_image(seed) for seed in seeds)
    expected = [[left, right] for left, right in itertools.combinations(range(20), 2) if seeds[left] == seeds[right]]
    assert find_near_duplicate_pairs(signatures).tolist() == expected
    expected_between = [[left, right - 9] for left, right in expected if left < 9 <= right]
    assert find_near_duplicate_pairs(signatures[:9], signatures[9:]).tolist() == expected_between


def test_empty_set_gives_no_pairs():
    empty, one = np.empty((0, SIGNATURE_BYTES), np.uint8), compute_signatures([make_image(0)])
    for arguments in [(empty,), (one,), (empty, one), (one, empty)]:
        assert find_near_duplicate_pairs(*arguments).shape == (0, 2)


@pytest.mark.parametrize("size", [(1, 1), (1, 900), (1031, 517)])
def test_signature_has_fixed_length_for_any_image_size(size):
    assert compute_signature(Image.new("RGB", size, "white")).shape == (SIGNATURE_BYTES,)


def test_signatures_of_other_length_are_rejected():
    with pytest.raises(ValueError, match="signatures has shape"):
        find_near_duplicate_pairs(np.zeros((2, 64), np.uint8))
