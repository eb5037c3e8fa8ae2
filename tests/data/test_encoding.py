import gzip
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gptcli.errors import UsageError
from gptcli.tables.text import detect_encoding, open_text

TEXT = "A café’s menu, for 5 €\nand a second line\n"
UNICODE_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def read(path, content, **options):
    path.write_bytes(content)
    with open_text(path, **options) as stream:
        return stream.read()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", [*UNICODE_ENCODINGS, "cp1252"])
def test_every_encoding_gives_the_same_text(tmp_path, encoding, pack):
    assert read(tmp_path / "a.txt", pack(TEXT.encode(encoding))) == TEXT
    assert detect_encoding(tmp_path / "a.txt")


def test_line_ends_are_translated_unless_asked(tmp_path):
    assert read(tmp_path / "a.txt", b"a\r\nb\r") == "a\nb\n"
    assert read(tmp_path / "a.txt", b"a\r\nb\r", newline="") == "a\r\nb\r"


def test_an_empty_file_is_text(tmp_path):
    assert read(tmp_path / "a.txt", b"") == ""


def test_a_stray_nul_is_text(tmp_path):
    assert read(tmp_path / "a.txt", f"{TEXT}\0".encode()) == f"{TEXT}\0"


def test_a_code_page_that_shows_only_after_a_megabyte_must_be_named(tmp_path):
    text = "nothing but plain letters\n" * 50_000 + "and then привет\n"
    assert read(tmp_path / "a.txt", text.encode()) == text
    with pytest.raises(UsageError, match=r"is not utf-8 .*--encoding"):
        read(tmp_path / "a.txt", text.encode("cp1251"))
    assert read(tmp_path / "a.txt", text.encode("cp1251"), encoding="cp1251") == text


def test_windows_text_that_is_partly_valid_utf8(tmp_path):
    text = "„Ein Gruß“ für Jürgen"
    assert read(tmp_path / "a.txt", text.encode("cp1252")) == text


def test_chinese_utf16_without_a_mark(tmp_path):
    text = "今天天气很好我们去公园\n明天也许会下雨\n"
    assert read(tmp_path / "a.txt", text.encode("utf-16-le")) == text


@pytest.mark.parametrize(
    "content",
    [random.Random(0).randbytes(5_000), b"\0" * 100, b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\nstream\nx\x9c\x03\0\0\0\0\x01"],
)
def test_a_binary_file_is_refused(tmp_path, content):
    with pytest.raises(UsageError, match=r"a\.txt is a binary file"):
        read(tmp_path / "a.txt", content)
    assert detect_encoding(tmp_path / "a.txt") is None


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("очень хороший новый фильм", "cp1251"),
        ("to był zły film, a książka była świetna", "cp1250"),
        ("この映画はとても面白かったです", "cp932"),
    ],
)
def test_other_code_pages_are_read(tmp_path, text, encoding):
    assert read(tmp_path / "a.txt", text.encode(encoding)) == text


def test_a_named_encoding_is_obeyed_and_never_papered_over(tmp_path):
    assert read(tmp_path / "a.txt", "ż".encode("iso8859-2"), encoding="iso8859-2") == "ż"
    with pytest.raises(UsageError, match="--encoding"):
        read(tmp_path / "a.txt", "café".encode("cp1252"), encoding="utf-8")


@pytest.mark.parametrize("repeats", [1, 50_000])
def test_damage_names_the_file_wherever_it_is_met(tmp_path, repeats):
    with pytest.raises(UsageError, match=r"a\.gz is a damaged gzip"):
        read(tmp_path / "a.gz", gzip.compress(TEXT.encode() * repeats)[:-12])
    with pytest.raises(UsageError, match=r"a\.txt is not utf-16"):
        read(tmp_path / "a.txt", (TEXT * repeats).encode("utf-16")[:-1])


def test_a_missing_file_is_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match=r"Cannot read .*a\.txt"), open_text(tmp_path / "a.txt"):
        pass


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.text(st.characters(exclude_categories=["Cs", "Cc"])), st.sampled_from(["utf-8", "utf-16", "utf-32"]))
def test_any_text_reads_back(tmp_path_factory, text, encoding):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    assert read(path, f"a{text}".encode(encoding)) == f"a{text}"
