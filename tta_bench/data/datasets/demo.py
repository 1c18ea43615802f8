import io
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import Field, NonNegativeInt

from tta_bench.core.config import StrictModel, validate_config
from tta_bench.core.file_io import write_atomic
from tta_bench.core.hashing import derive_seed, hash_json
from tta_bench.data.datasets import Dataset, Request, SiteReader, datasets
from tta_bench.data.images import synthetic_fundus
from tta_bench.data.sites import Sample

_THREAD_COUNT = 4


class DemoOptions(StrictModel):
    sites: dict[str, list[NonNegativeInt]] = Field(
        {"Home": [500, 500, 500], "Cool": [240, 100, 60], "Hazy": [130, 130, 130], "Dim": [80, 140, 160]},
        min_length=2,
        description="Images in each class, by site. The first site is the source.",
    )
    size: int = Field(96, ge=16, le=4096)


@datasets.register("demo")
def create_demo(request: Request) -> Dataset:
    """Synthetic: generated fundus-like images from four cameras. It needs no download."""
    options = validate_config(DemoOptions, dict(request.options), "dataset.options")
    sites = {
        name: SiteReader(partial(_generate_site, request.cache_directory, site_index, class_counts, options.size))
        for site_index, (name, class_counts) in enumerate(options.sites.items())
    }
    return Dataset(sites, source=list(sites)[:1], preprocess="fundus", synthetic=True)


def _generate_site(cache_directory: Path, site_index: int, class_counts: list[int], size: int) -> list[Sample]:
    directory = cache_directory / hash_json(synthetic_fundus.VERSION, site_index, len(class_counts), size)
    source_camera, *target_cameras = synthetic_fundus.CAMERAS
    camera = target_cameras[(site_index - 1) % len(target_cameras)] if site_index else source_camera
    keys = [(grade, index) for grade, count in enumerate(class_counts) for index in range(count)]
    file_names = {key: "{}-{}.jpg".format(*key) for key in keys}

    def write_image(key: tuple[int, int]) -> None:
        rng, content = np.random.default_rng(derive_seed("drawing", site_index, *key)), io.BytesIO()
        image = synthetic_fundus.draw_fundus(key[0] / max(len(class_counts) - 1, 1), camera, size, rng)
        image.save(content, "JPEG", quality=92)
        write_atomic(directory / file_names[key], content.getvalue())

    existing_names = set(os.listdir(directory)) if directory.exists() else set()
    missing_keys = [key for key, name in file_names.items() if name not in existing_names]
    with ThreadPoolExecutor(_THREAD_COUNT) as executor:  # blurring, resizing and fsync release the GIL
        list(executor.map(write_image, missing_keys, buffersize=4 * _THREAD_COUNT))
    return [Sample(os.path.join(directory, name), str(grade)) for (grade, _), name in file_names.items()]
