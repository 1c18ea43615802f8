import pytest

from tta_bench.core.file_io import read_text


@pytest.mark.parametrize("text", ["", "São João"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "windows-1252"])
def test_read_text_decodes_without_warning(tmp_path, caplog, encoding, text):
    (tmp_path / "a.txt").write_text(text, encoding=encoding)
    assert read_text(tmp_path / "a.txt", limit_mb=1) == text
    assert caplog.messages == []
