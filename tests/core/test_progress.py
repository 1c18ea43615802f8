import logging

import pytest

from tta_bench.core.progress import track_progress


@pytest.mark.parametrize(
    ("total_count", "expected_counts"), [(0, []), (1, [1]), (3, [1, 2, 3]), (1000, [250, 500, 750, 1000])]
)
def test_track_progress_logs_at_most_four_info_records(caplog, total_count, expected_counts):
    with caplog.at_level(logging.INFO):
        assert list(track_progress(range(total_count), "adapt")) == list(range(total_count))
    assert caplog.messages == [f"adapt: {count}/{total_count}" for count in expected_counts]
