import pytest
from fake_sweeps import make_site, write_fake_sweep, write_scheme


@pytest.fixture(scope="session")
def fake_output(tmp_path_factory):
    """The output directory of source, tent (three settings) and t3a on the targets A, B and C. Read only."""
    return write_fake_sweep(tmp_path_factory.mktemp("fake"))


@pytest.fixture(scope="session")
def all_pairs_output(tmp_path_factory):
    return write_scheme(tmp_path_factory.mktemp("all_pairs"), "all-pairs")


@pytest.fixture(scope="session")
def corrupted_output(tmp_path_factory):
    """Two corruptions at two severities of each of the sites A and B."""
    targets = [
        make_site(f"{site} {corruption} {severity}", base_site=site, corruption=corruption, severity=severity)
        for site in "AB"
        for corruption in ("fog", "snow")
        for severity in (1, 5)
    ]
    return write_fake_sweep(tmp_path_factory.mktemp("corrupted"), targets=targets)
