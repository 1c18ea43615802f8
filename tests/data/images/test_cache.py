import numpy as np
import pytest
from helpers import make_image
from PIL import Image

from tta_bench.core.errors import InputError
from tta_bench.data.images.cache import (
    ConcatenatedMemmap,
    build_cache,
    identify_images,
    load_pixel_hashes,
    load_signatures,
)
from tta_bench.data.images.near_duplicates import compute_signature
from tta_bench.data.images.preprocess import Preprocessing

PLAIN = Preprocessing(size=32)


@pytest.fixture
def image_paths(tmp_path):
    paths = [str(tmp_path / f"{seed}.png") for seed in range(5)]
    for seed, path in enumerate(paths):
        make_image(seed).save(path)
    return paths


@pytest.fixture
def cache_path(tmp_path, image_paths):
    build_cache(tmp_path / "key.npy", image_paths, PLAIN, thread_count=2)
    return tmp_path / "key.npy"


def delete_signatures(cache_path):
    (signatures_path,) = cache_path.parent.glob("key.signatures-*")
    signatures_path.unlink()
    return signatures_path


def test_build_cache_lists_every_unreadable_file_and_writes_nothing(tmp_path, image_paths):
    truncated_paths = [tmp_path / f"truncated.{suffix}" for suffix in ("jpg", "png", "tif")]
    for path in truncated_paths:
        make_image(1, size=200).save(path)
        path.write_bytes(path.read_bytes()[:3000])
    (tmp_path / "empty.jpg").touch()
    Image.fromarray(np.full((8, 8), 4095, np.uint16)).save(tmp_path / "12-bit.png")
    unreadable_paths = [*map(str, truncated_paths), *(str(tmp_path / name) for name in ("empty.jpg", "12-bit.png"))]
    with pytest.raises(InputError) as error:
        build_cache(tmp_path / "cache" / "key.npy", [image_paths[0], *unreadable_paths], PLAIN, thread_count=2)
    assert all(path in str(error.value) for path in unreadable_paths)
    assert image_paths[0] not in str(error.value)
    assert not list((tmp_path / "cache").iterdir())


def test_concatenated_memmap_indexes_across_files(tmp_path, image_paths):
    build_cache(tmp_path / "a.npy", image_paths[:2], PLAIN, 1)
    build_cache(tmp_path / "b.npy", image_paths[2:], PLAIN, 2)
    actual = ConcatenatedMemmap([tmp_path / "a.npy", tmp_path / "b.npy"])[np.array([4, 0, 2, 1])]
    assert np.array_equal(actual, [np.asarray(make_image(seed)) for seed in (4, 0, 2, 1)])


def test_stored_signatures_do_not_depend_on_preprocessing(tmp_path, image_paths):
    preprocessing = Preprocessing(recipe="fundus-dr", size=16, crop="disc")
    build_cache(tmp_path / "key.npy", image_paths, preprocessing, 1)
    actual = load_signatures(tmp_path / "key.npy", ["missing.png"] * 5, preprocessing)
    assert np.array_equal(actual, [compute_signature(make_image(seed)) for seed in range(5)])


def test_identify_images_equals_cached_identities(cache_path, image_paths):
    *identities, error = identify_images([*image_paths, "missing.png"], PLAIN, 2)
    assert [identity.pixel_hash.encode() for identity in identities] == load_pixel_hashes([cache_path]).tolist()
    expected = load_signatures(cache_path, image_paths, PLAIN)
    assert np.array_equal([identity.signature for identity in identities], expected)
    assert str(error) == "missing.png: No such file or directory"


def test_load_signatures_completes_cache_without_signatures(cache_path, image_paths):
    expected = load_signatures(cache_path, image_paths, PLAIN)
    signatures_path = delete_signatures(cache_path)
    assert np.array_equal(load_signatures(cache_path, image_paths, PLAIN), expected)
    assert signatures_path.exists()


def test_load_signatures_rejects_cache_with_incorrectly_decoded_pixels(cache_path, image_paths):
    signatures_path = delete_signatures(cache_path)
    pixels = np.load(cache_path)
    pixels[3] = 255 - pixels[3]
    np.save(cache_path, pixels)
    with pytest.raises(InputError, match=r"(?s)^1 image file.*3\.png"):
        load_signatures(cache_path, image_paths, PLAIN)
    assert not signatures_path.exists()
