import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from helpers import ENVIRONMENT, make_image
from PIL import ExifTags, Image

from tta_bench.core.errors import InputError
from tta_bench.data.images.decode import MAX_PIXELS, decode_image, raise_pillow_pixel_limit

RGB = make_image(0).quantize(200).convert("RGB")
GRAY = RGB.convert("L")
GRAY_16_BIT = Image.fromarray(np.asarray(GRAY).astype(np.uint16) * 257)
PHOTOMETRIC_TAG, MAX_SAMPLE_VALUE_TAG = 262, 281


def decode_pixels(path):
    return np.asarray(decode_image(str(path))[0])


def assert_rejected(path, cause):
    with pytest.raises(InputError, match=cause) as error:
        decode_image(str(path))
    assert str(error.value).startswith(f"{path}: ")


def make_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def widen_samples(image, bit_depth):
    """Return samples whose top 8 of `bit_depth` bits are `image`, with noise in the other bits."""
    samples = np.asarray(image).astype(np.uint16) << (bit_depth - 8)
    return samples | np.random.default_rng(0).integers(0, 2 ** (bit_depth - 8), samples.shape, np.uint16)


def write_16_bit_png(path, samples, significant_bits=None):
    channel_count = samples.shape[2] if samples.ndim == 3 else 1
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[channel_count]
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", samples.shape[1], samples.shape[0], 16, color_type, 0, 0, 0)]
    if significant_bits:
        chunks.append(b"sBIT" + bytes([significant_bits] * channel_count))
    chunks += [b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in samples.astype(">u2"))), b"IEND"]
    body = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    return path


def write_tiff(path, samples, extra_tags=(), byte_order="<", is_compressed=False, bit_depth=16):
    """Write one strip of `samples`. Pillow cannot write 16-bit color or 12-bit gray."""
    content = samples.astype(f"{byte_order}u2").tobytes()
    if bit_depth == 12:
        content = np.packbits(np.unpackbits(samples.astype(">u2").view(np.uint8)).reshape(-1, 16)[:, 4:]).tobytes()
    content = zlib.compress(content) if is_compressed else content
    content += bytes(len(content) % 2)
    channel_count = samples.shape[2] if samples.ndim == 3 else 1
    tags = {256: samples.shape[1], 257: samples.shape[0], 258: bit_depth, 259: 8 if is_compressed else 1, 273: 8}
    tags |= {PHOTOMETRIC_TAG: 2 if channel_count == 3 else 1, 277: channel_count, 279: len(content), **dict(extra_tags)}
    entries = b"".join(struct.pack(f"{byte_order}HHIHH", tag, 3, 1, value, 0) for tag, value in sorted(tags.items()))
    header = {"<": b"II", ">": b"MM"}[byte_order] + struct.pack(f"{byte_order}HI", 42, 8 + len(content))
    path.write_bytes(header + content + struct.pack(f"{byte_order}H", len(tags)) + entries + bytes(4))
    return path


def write_16_bit_ppm(path, samples, max_value):
    header = f"{'P6' if samples.ndim == 3 else 'P5'} {samples.shape[1]} {samples.shape[0]} {max_value}\n"
    path.write_bytes(header.encode() + samples.astype(">u2").tobytes())
    return path


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("alpha.png", RGB.convert("RGBA"), {}, RGB),
        ("palette.png", make_image(0).quantize(200), {}, RGB),
        ("palette.gif", make_image(0).quantize(200), {}, RGB),
        ("cmyk.tif", RGB.convert("CMYK"), {}, RGB),
        ("Œil droit é.TIFF", RGB, {"compression": "tiff_lzw"}, RGB),
        ("png content.JPG", RGB, {"format": "PNG"}, RGB),
        ("color.bmp", RGB, {}, RGB),
        ("color.ppm", RGB, {}, RGB),
        ("color.jp2", RGB, {}, RGB),
        ("color.webp", RGB, {"lossless": True}, RGB),
        ("rotated.png", RGB.rotate(90), {"exif": make_exif(6)}, RGB),
        ("rotated.tif", RGB.rotate(90), {"exif": make_exif(6)}, RGB),
        ("gray.png", GRAY, {}, GRAY),
        ("gray alpha.png", GRAY.convert("LA"), {}, GRAY),
        ("16-bit.png", GRAY_16_BIT, {}, GRAY),
        ("16-bit.tif", GRAY_16_BIT, {}, GRAY),
        ("16-bit.jp2", GRAY_16_BIT, {}, GRAY),
        ("16-bit rotated.tif", GRAY_16_BIT.rotate(90), {"exif": make_exif(6)}, GRAY),
        ("16-bit rotated.png", GRAY_16_BIT.rotate(90), {"exif": make_exif(6)}, GRAY),
        ("white is zero.tif", GRAY, {"tiffinfo": {PHOTOMETRIC_TAG: 0}}, GRAY),
    ],
)
def test_decode_gives_same_pixels_for_every_encoding(tmp_path, name, image, options, expected):
    image.save(tmp_path / name, **options)
    assert np.array_equal(decode_pixels(tmp_path / name), expected.convert("RGB"))


@pytest.mark.parametrize("image", [GRAY, RGB], ids=["gray", "color"])
class TestBitDepth:
    @pytest.mark.parametrize("significant_bits", [None, 12])
    def test_full_range_png_keeps_high_byte(self, tmp_path, image, significant_bits):
        path = write_16_bit_png(tmp_path / "a.png", widen_samples(image, 16), significant_bits)
        assert np.array_equal(decode_pixels(path), image.convert("RGB"))

    def test_dark_png_on_16_bit_scale_is_not_brightened(self, tmp_path, image):
        dark = image.point(lambda value: value // 8)
        path = write_16_bit_png(tmp_path / "a.png", np.asarray(dark).astype(np.uint16) * 257)
        assert np.array_equal(decode_pixels(path), dark.convert("RGB"))

    @pytest.mark.parametrize("bit_depth", [10, 12, 14])
    def test_png_is_scaled_by_significant_bits(self, tmp_path, image, bit_depth):
        path = write_16_bit_png(tmp_path / "a.png", widen_samples(image, bit_depth), bit_depth)
        assert np.array_equal(decode_pixels(path), image.convert("RGB"))

    @pytest.mark.parametrize("byte_order", ["<", ">"])
    @pytest.mark.parametrize("is_compressed", [False, True])
    def test_tiff_is_scaled_by_max_sample_value(self, tmp_path, image, byte_order, is_compressed):
        tags = {MAX_SAMPLE_VALUE_TAG: 4095}
        path = write_tiff(tmp_path / "a.tif", widen_samples(image, 12), tags, byte_order, is_compressed)
        assert np.array_equal(decode_pixels(path), image.convert("RGB"))

    def test_ppm_is_scaled_by_max_value(self, tmp_path, image):
        path = write_16_bit_ppm(tmp_path / "a.ppm", widen_samples(image, 12), 4095)
        assert np.abs(decode_pixels(path) - np.asarray(image.convert("RGB"), int)).max() <= 1

    @pytest.mark.parametrize("bit_depth", [8, 10, 12, 14])
    def test_undeclared_low_bit_depth_is_rejected(self, tmp_path, image, bit_depth):
        samples = widen_samples(image, bit_depth)
        assert_rejected(write_16_bit_png(tmp_path / "a.png", samples), "bit depth")
        assert_rejected(write_tiff(tmp_path / "a.tif", samples), "bit depth")
        assert_rejected(write_16_bit_ppm(tmp_path / "a.ppm", samples, 65535), "bit depth")


def test_packed_12_bit_tiff_is_scaled(tmp_path):
    path = write_tiff(tmp_path / "a.tif", widen_samples(GRAY, 12), bit_depth=12)
    assert np.array_equal(decode_pixels(path), GRAY.convert("RGB"))


def test_opaque_alpha_does_not_hide_low_bit_depth(tmp_path):
    opaque = np.full(GRAY.size, 65535, np.uint16)
    color = np.dstack([widen_samples(RGB, 12), opaque])
    assert np.array_equal(decode_pixels(write_16_bit_png(tmp_path / "a.png", color, 12)), RGB)
    assert_rejected(write_16_bit_png(tmp_path / "b.png", color), "bit depth")
    assert_rejected(write_16_bit_png(tmp_path / "c.png", np.dstack([widen_samples(GRAY, 12), opaque])), "bit depth")


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_samples_outside_16_bit_range_are_rejected(tmp_path, dtype):
    Image.fromarray(np.array([[-1000, 30000]], dtype)).save(tmp_path / "a.tif")
    assert_rejected(tmp_path / "a.tif", "8 or 16 bits")


@pytest.mark.parametrize("byte_order", ["<", ">"])
@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("bit_depth", [12, 16])
def test_white_is_zero_tiff_is_inverted(tmp_path, byte_order, is_compressed, bit_depth):
    max_value = 2**bit_depth - 1
    tags = {PHOTOMETRIC_TAG: 0, MAX_SAMPLE_VALUE_TAG: max_value}
    path = write_tiff(tmp_path / "a.tif", max_value - widen_samples(GRAY, bit_depth), tags, byte_order, is_compressed)
    assert np.array_equal(decode_pixels(path), GRAY.convert("RGB"))


@pytest.mark.parametrize("side_lengths", [(8, 32), (32, 8), (8, 32, 16)])
def test_tiff_with_thumbnails_gives_largest_page(tmp_path, side_lengths):
    first_page, *other_pages = (RGB.resize((length, length)) for length in side_lengths)
    first_page.save(tmp_path / "a.tif", save_all=True, append_images=other_pages)
    assert np.array_equal(decode_pixels(tmp_path / "a.tif"), RGB)


def test_tiff_with_only_a_preview_page_is_rejected(tmp_path):
    RGB.save(tmp_path / "a.tif", tiffinfo={ExifTags.Base.NewSubfileType: 1})
    assert_rejected(tmp_path / "a.tif", "preview")


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_file_with_several_images_is_rejected(tmp_path, suffix):
    make_image(1).save(tmp_path / f"a.{suffix}", save_all=True, append_images=[make_image(3)])
    assert_rejected(tmp_path / f"a.{suffix}", "2 (pages|frames)")


def test_jpeg_with_embedded_preview_gives_first_frame(tmp_path):
    make_image(1).save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[make_image(3, size=8)])
    make_image(1).save(tmp_path / "b.jpg")
    assert np.array_equal(decode_pixels(tmp_path / "a.jpg"), decode_pixels(tmp_path / "b.jpg"))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    "orientation_field", [(3, 1, b"\6"), (1, 1, b"\6"), (2, 2, b"6")], ids=["short", "byte", "ascii"]
)
def test_mistyped_exif_fields_keep_orientation(tmp_path, suffix, orientation_field):
    fields = struct.pack("<HHI4s", 274, *orientation_field) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    RGB.save(tmp_path / f"a.{suffix}", exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + fields + bytes(4))
    RGB.save(tmp_path / f"b.{suffix}")
    assert np.array_equal(
        decode_pixels(tmp_path / f"a.{suffix}"), np.rot90(decode_pixels(tmp_path / f"b.{suffix}"), -1)
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "gif", "bmp", "webp"])
def test_corrupt_header_raises_only_input_error(tmp_path, suffix):
    path, rng = tmp_path / f"a.{suffix}", np.random.default_rng(0)
    make_image(0, size=8).save(path, exif=make_exif(6))
    content, messages = path.read_bytes(), []
    for _ in range(60):
        corrupted = bytearray(content)
        corrupted[rng.integers(min(len(content), 150))] ^= 1 << rng.integers(3)
        path.write_bytes(corrupted)
        try:
            decode_image(str(path))
        except InputError as error:
            messages.append(str(error))
    assert messages
    assert all(message.startswith(f"{path}: ") for message in messages)


def write_png_header(path, side_length):
    RGB.save(path)
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", side_length, side_length)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    return path


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("pillow_limit", [Image.MAX_IMAGE_PIXELS, None])
@pytest.mark.parametrize("side_length", [15_000, 100_000])
def test_image_over_pixel_limit_is_rejected_from_header(tmp_path, monkeypatch, side_length, pillow_limit):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillow_limit)
    assert_rejected(write_png_header(tmp_path / "a.png", side_length), "200 megapixels")


@pytest.mark.parametrize(("initial", "expected"), [(10**6, MAX_PIXELS), (10**9, 10**9), (None, None)])
def test_raise_pillow_pixel_limit_never_lowers_limit(monkeypatch, initial, expected):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", initial)
    raise_pillow_pixel_limit()
    actual = Image.MAX_IMAGE_PIXELS
    assert actual == expected


def test_import_and_decoding_keep_pillow_limit_and_warning_filters(tmp_path):
    RGB.save(tmp_path / "a.png")
    program = """
import sys, warnings, numpy
from PIL import Image
expected = Image.MAX_IMAGE_PIXELS, list(warnings.filters)
from tta_bench.data.images.decode import decode_image
decode_image(sys.argv[1])
assert (Image.MAX_IMAGE_PIXELS, warnings.filters) == expected
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "a.png"], env=ENVIRONMENT, check=True)
