from dataclasses import replace
from functools import partial

from tta_bench.data.datasets import Dataset, DownloadInfo, Request, SiteReader, datasets
from tta_bench.data.readers import aptos, ddr, deepdrid, eyepacs, idrid, messidor2
from tta_bench.data.sites import Sample


@datasets.register("dr")
def create_dr(request: Request) -> Dataset:
    """Diabetic retinopathy in five grades, from Kaggle's EyePACS to five sites (the paper's Table 3)."""
    sites = {
        name: SiteReader(partial(publisher.read_samples, request), publisher.DOWNLOAD_INFO, counts)
        for name, publisher, counts in [
            ("Kaggle", eyepacs, (708, 708, 708, 708, 708)),
            ("Messidor-2", messidor2, (1017, 270, 347, 75, 35)),
            ("APTOS", aptos, (1805, 370, 999, 193, 295)),
            ("IDRiD", idrid, (168, 25, 168, 93, 62)),
            ("OIA-DDR", ddr, (6266, 630, 4477, 236, 913)),
            ("DeepDRiD", deepdrid, (540, 140, 234, 214, 72)),
        ]
    }
    return Dataset(sites, source=["Kaggle"], classes=list("01234"), preprocess="fundus-dr", graded=True)


@datasets.register("dr-ls")
def create_dr_label_shift(request: Request) -> Dataset:
    """As `dr`, with one label-shifted target: IDRiD, plus APTOS's grades 1, 3 and 4 (the paper's Table 7)."""

    def read_samples() -> list[Sample]:
        return idrid.read_samples(request) + [
            sample for sample in aptos.read_samples(request) if sample.label in {"1", "3", "4"}
        ]

    download_fields = (
        f"IDRiD: {idrid_text}. APTOS: {aptos_text}"
        for idrid_text, aptos_text in zip(idrid.DOWNLOAD_INFO, aptos.DOWNLOAD_INFO, strict=True)
    )
    dataset = create_dr(request)
    return replace(
        dataset,
        sites={"Kaggle": dataset.sites["Kaggle"], "DR-LS": SiteReader(read_samples, DownloadInfo(*download_fields))},
    )
