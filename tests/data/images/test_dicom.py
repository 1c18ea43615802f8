from pathlib import Path

import numpy as np
import pydicom
import pytest
from helpers import make_image
from pydicom import uid
from pydicom.pixels import convert_color_space, get_decoder

from tta_bench.core.errors import InputError
from tta_bench.data.images.decode import decode_image
from tta_bench.data.images.dicom import read_dicom_patient_id
from tta_bench.data.images.preprocess import preprocess_image

# By path, because `pydicom.data.get_testdata_file` downloads a file that it does not find.
SAMPLE_DIRECTORY = Path(pydicom.__file__).parent / "data" / "test_files"
RGB = np.asarray(make_image(0))
GRAY = RGB[..., 0]


def write_dicom(path, samples, photometric_interpretation, bits_stored=8, is_compressed=False, **attributes):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(samples, photometric_interpretation, bits_stored)
    dataset.update(attributes)
    if is_compressed:
        dataset.compress(uid.RLELossless)
    dataset.save_as(path, enforce_file_format=True)
    return str(path)


def decode_pixels(path):
    return np.asarray(decode_image(str(path))[0], dtype=int)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_dicom_without_extension_gives_pixels_of_png(tmp_path, is_compressed):
    make_image(0).save(tmp_path / "a.png")
    path = write_dicom(tmp_path / "IM0001", RGB, "RGB", is_compressed=is_compressed)
    assert np.array_equal(preprocess_image(path, "plain", 24), preprocess_image(tmp_path / "a.png", "plain", 24))


@pytest.mark.parametrize("bits_stored", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(
    ("interpretation", "pixels", "expected"),
    [("MONOCHROME2", GRAY, GRAY[..., None]), ("MONOCHROME1", GRAY, 255 - GRAY[..., None]), ("RGB", RGB, RGB)],
    ids=["monochrome2", "monochrome1", "rgb"],
)
def test_samples_are_scaled_by_bits_stored(tmp_path, bits_stored, interpretation, pixels, expected):
    path = write_dicom(tmp_path / "a.dcm", pixels.astype(np.uint16) << (bits_stored - 8), interpretation, bits_stored)
    assert (decode_pixels(path) == expected).all()


def test_ybr_is_converted_to_rgb(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", convert_color_space(RGB, "RGB", "YBR_FULL"), "YBR_FULL")
    assert np.abs(decode_pixels(path) - RGB).max() <= 1


@pytest.mark.parametrize(
    ("interpretation", "expected"), [("MONOCHROME2", [0, 0, 64, 255, 255]), ("MONOCHROME1", [255, 255, 191, 0, 0])]
)
def test_first_window_applies_after_rescale(tmp_path, interpretation, expected):
    hounsfield_units = np.array([[-1000, -160, -60, 240, 1000]])
    samples = ((hounsfield_units + 1024) // 2).astype(np.int16)
    attributes = {"RescaleSlope": 2, "RescaleIntercept": -1024, "WindowCenter": [40, -600], "WindowWidth": [400, 1500]}
    path = write_dicom(tmp_path / "a.dcm", samples, interpretation, 16, **attributes)
    assert decode_pixels(path)[0, :, 0].tolist() == expected


def test_voi_lut_maps_samples(tmp_path):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [4, 10, 12])
    table.add_new("LUTData", "US", [0, 819, 1638, 4095])
    samples = np.array([[0, 11, 12, 500]], np.uint16)
    path = write_dicom(tmp_path / "a.dcm", samples, "MONOCHROME2", 12, VOILUTSequence=[table])
    assert decode_pixels(path)[0, :, 0].tolist() == [0, 51, 102, 255]


@pytest.mark.parametrize(("dtype", "minimum"), [(np.int16, -500), (np.uint16, 100)])
def test_samples_without_display_range_are_stretched(tmp_path, dtype, minimum):
    path = write_dicom(tmp_path / "a.dcm", (minimum + np.array([[0, 200, 1000]])).astype(dtype), "MONOCHROME2", 16)
    assert decode_pixels(path)[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("encoding", ["RLE", "bigendian", "implicit", "jp2klossless"])
def test_lossless_transfer_syntaxes_give_equal_pixels(encoding):
    expected = decode_pixels(SAMPLE_DIRECTORY / "MR_small.dcm")
    assert np.array_equal(decode_pixels(SAMPLE_DIRECTORY / f"MR_small_{encoding}.dcm"), expected)
    assert np.ptp(expected) > 150


@pytest.mark.parametrize("name", ["jpeg_dcmtk", "dcmtk_+eb+cr", "dcmtk_+eb+cy+np", "gdcm_KY", "rle_16bit"])
def test_color_transfer_syntaxes_give_same_colors(name):
    expected = decode_pixels(SAMPLE_DIRECTORY / "SC_rgb_rle.dcm")
    assert np.abs(decode_pixels(SAMPLE_DIRECTORY / f"SC_rgb_{name}.dcm") - expected).mean() < 6


def test_palette_is_applied():
    dataset = pydicom.dcmread(SAMPLE_DIRECTORY / "examples_palette.dcm")
    expected = np.frombuffer(dataset.RedPaletteColorLookupTableData, "<u2")[dataset.pixel_array] >> 8
    assert np.array_equal(decode_pixels(SAMPLE_DIRECTORY / "examples_palette.dcm")[..., 0], expected)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("SC_rgb_rle_2frame.dcm", "2 frames"), ("rtplan.dcm", "no PixelData"), ("MR_truncated.dcm", "bytes")],
)
def test_file_without_one_whole_image_is_rejected_by_name(name, cause):
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        decode_image(str(SAMPLE_DIRECTORY / name))


def test_jpeg_ls_is_decoded_or_names_missing_decoder():
    path = SAMPLE_DIRECTORY / "MR_small_jpeg_ls_lossless.dcm"
    if get_decoder(uid.JPEGLSLossless).is_available:
        assert np.array_equal(decode_pixels(path), decode_pixels(SAMPLE_DIRECTORY / "MR_small.dcm"))
    else:
        with pytest.raises(InputError, match=r"JPEG-LS Lossless.*pip install pylibjpeg"):
            decode_pixels(path)


def test_size_over_pixel_limit_is_rejected_from_header(tmp_path):
    with pytest.raises(InputError, match="200 megapixels"):
        decode_image(write_dicom(tmp_path / "a.dcm", GRAY, "MONOCHROME2", Rows=20_000, Columns=20_000))


def test_read_dicom_patient_id_distinguishes_missing_id_from_other_format(tmp_path):
    make_image(0).save(tmp_path / "c.png")
    assert read_dicom_patient_id(write_dicom(tmp_path / "a", GRAY, "MONOCHROME2", PatientID=" P-17 ")) == "P-17"
    assert read_dicom_patient_id(write_dicom(tmp_path / "b", GRAY, "MONOCHROME2")) == ""
    assert read_dicom_patient_id(str(tmp_path / "c.png")) is None
