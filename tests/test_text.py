import pytest

from transformer_fp8.utils import read_text


@pytest.mark.parametrize(
    "text", ["Plain words.\nMore\n", "naïve 😀\nшили щит и шип\n", "一个世界。文字很多。\n"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_every_encoding_and_line_end_reads_the_same(tmp_path, text, encoding, bom, line_end):
    (tmp_path / "text").write_bytes((bom + text.replace("\n", line_end)).encode(encoding))
    assert read_text(tmp_path / "text") == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"\xef\xbb\xbf \n", "empty"),
        (b"caf\xe9 ", "byte 3"),
        (bytes(8), "NUL"),
    ],
)
def test_a_bad_file_is_named_in_one_line(tmp_path, data, message):
    if data is not None:
        (tmp_path / "a\nb").write_bytes(data)
    with pytest.raises(ValueError, match=message) as error:
        read_text(tmp_path / "a\nb")
    assert "a\\nb" in str(error.value)
