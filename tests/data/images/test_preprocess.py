import numpy as np
import pytest
from helpers import make_image
from PIL import ExifTags, Image
from scipy.ndimage import gaussian_filter

from tta_bench.core.errors import InputError
from tta_bench.data.images.preprocess import Preprocessing, preprocess_image
from tta_bench.data.images.synthetic_fundus import CAMERAS, draw_fundus

CROPS = ["threshold", "disc"]


def save_image(image, path, **options):
    image.save(path, **options)
    return str(path)


@pytest.mark.parametrize("crop", CROPS)
@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_reduced_decoding_is_upright_and_close_to_full_decoding(tmp_path, mode, crop):
    fundus = draw_fundus(1, CAMERAS[3], 1200, np.random.default_rng(0))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated_path = save_image(fundus.rotate(90, expand=True).convert(mode), tmp_path / "a.jpg", quality=95, exif=exif)
    expected = Preprocessing(recipe="fundus", size=128, crop=crop)(save_image(fundus, tmp_path / "b.bmp"))
    actual = Preprocessing(recipe="fundus", size=128, crop=crop)(rotated_path)
    assert np.abs(actual - expected.astype(int)).mean() < 2.5


@pytest.mark.parametrize("crop", CROPS)
def test_small_fundus_in_large_frame_is_decoded_at_full_size(tmp_path, crop):
    frame = Image.new("RGB", (1600, 1600))
    frame.paste(draw_fundus(1, CAMERAS[0], 128, np.random.default_rng(0)), (640, 640))
    path = save_image(frame, tmp_path / "a.jpg")
    expected = Preprocessing(recipe="fundus", size=64, crop=crop, full_decode=True)(path)
    assert np.array_equal(Preprocessing(recipe="fundus", size=64, crop=crop)(path), expected)
    assert expected[16:48, 16:48, 0].min() > 50


@pytest.fixture
def framed_noise_path(tmp_path):
    frame = Image.new("RGB", (300, 260), (7, 7, 7))
    frame.paste(make_image(0, size=224), (40, 10))
    return save_image(frame, tmp_path / "a.png")


def test_threshold_crop_removes_black_border_and_masks_corners(framed_noise_path):
    actual = Preprocessing(recipe="fundus", crop="threshold")(framed_noise_path)
    assert np.array_equal(actual[40:184, 40:184], np.asarray(make_image(0, size=224))[40:184, 40:184])
    assert not actual[:30, :30].any()
    assert actual.any(axis=2).mean() == pytest.approx(np.pi / 4, abs=0.005)


def test_fundus_dr_subtracts_gaussian_blur(framed_noise_path):
    masked = Preprocessing(recipe="fundus")(framed_noise_path).astype(float)
    expected = (4 * masked - 4 * gaussian_filter(masked, (10, 10, 0), mode="mirror") + 128).clip(0, 255)
    assert np.abs(Preprocessing(recipe="fundus-dr")(framed_noise_path) - expected).max() < 0.51


@pytest.mark.parametrize("crop", CROPS)
def test_dark_image_is_not_cropped(tmp_path, crop):
    path = save_image(Image.new("RGB", (50, 40), (3, 3, 3)), tmp_path / "a.png")
    assert Preprocessing(recipe="fundus", size=32, crop=crop)(path).max() == 3


def test_pad_keeps_aspect_ratio(tmp_path):
    actual = Preprocessing(size=32, fit="pad")(save_image(Image.new("RGB", (64, 32), "white"), tmp_path / "a.png"))
    assert actual[:, 0, 0].tolist() == [0] * 8 + [255] * 16 + [0] * 8


def test_pad_keeps_aspect_ratio_of_truncated_disc(tmp_path):
    truncated = draw_fundus(0, CAMERAS[3], 256, np.random.default_rng(0)).crop((0, 32, 358, 224))
    actual = Preprocessing(recipe="fundus", size=32, fit="pad", crop="disc")(save_image(truncated, tmp_path / "a.png"))
    assert actual[:, 16].any(axis=1).tolist() == [False] * 4 + [True] * 24 + [False] * 4


@pytest.mark.parametrize(("recipe", "crop"), [("plain", "disc"), ("plain", "threshold"), ("fundus", "threshold")])
def test_dump_omits_crop_where_pixels_do_not_depend_on_disc(recipe, crop):
    expected = {"recipe": recipe, "size": 224, "fit": "stretch", "full_decode": False}
    assert Preprocessing(recipe=recipe, crop=crop).model_dump() == expected
    assert Preprocessing(**expected) == Preprocessing(recipe=recipe, crop=crop)


def test_disc_crop_survives_dump_and_without_mask():
    preprocessing = Preprocessing(recipe="fundus-dr", crop="disc")
    assert Preprocessing.model_validate_json(preprocessing.model_dump_json()).crop == "disc"
    assert preprocessing.without_mask().model_dump()["crop"] == "disc"


def test_preprocess_image_returns_writable_array_for_path_object(tmp_path):
    make_image(0).save(tmp_path / "a.png")
    actual = preprocess_image(tmp_path / "a.png", "plain", 32)
    assert np.array_equal(actual, make_image(0))
    assert actual.dtype == np.uint8
    assert actual.flags.writeable


@pytest.mark.parametrize(("recipe", "image_size", "name"), [("fundis", 32, "recipe"), ("plain", 0, "image_size")])
def test_preprocess_image_rejects_invalid_argument_by_name(recipe, image_size, name):
    with pytest.raises(InputError, match=f"{name}: "):
        preprocess_image("a.png", recipe, image_size)
