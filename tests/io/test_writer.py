import csv
import random
import subprocess
import sys
import weakref
import zipfile

import polars as pl
import pytest

from driprec import DripError
from driprec.io.reader import read_table
from driprec.io.writer import check_format, write_table

SUFFIXES = [".csv", ".parquet", ".jsonl", ".xlsx"]


def generate_special_ids():
    rng = random.Random(0)
    random_ids = ("".join(rng.choices("'=+-@\",;\t\r\n a1é\x1b", k=rng.randint(1, 5))).strip() for _ in range(2000))
    fixed_ids = ["007", "NA", "12.0", "1234567890123456789", "<r>x</r>", "{=1}", "http://example.invalid", "_x0041_"]
    return [*fixed_ids, *(text for text in random_ids if text and text.count(",") < 2)]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_ids_round_trip(tmp_path, suffix):
    frame = pl.DataFrame({"user": generate_special_ids()}).with_columns(rank=pl.int_range(pl.len()), score=0.25)
    write_table([frame[:0], frame[:7], frame[7:]], tmp_path / f"out{suffix}")
    assert read_table(tmp_path / f"out{suffix}", frame.columns).rows() == frame.rows()
    assert [path.name for path in tmp_path.iterdir()] == [f"out{suffix}"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_empty_table_round_trips(tmp_path, suffix):
    write_table(pl.DataFrame(schema={"user": pl.String}), tmp_path / f"out{suffix}")
    assert read_table(tmp_path / f"out{suffix}", ["user"], allow_empty=True).is_empty()


def test_csv_escapes_formulas_but_not_plain_ids_or_numbers(capsys):
    plain, formulas = ["+4412345", "-5", "-a_b.c", "'tis", "a=b"], ["=1+1", "@x", "+1+1", "-2+3", "\t=1"]
    write_table(pl.DataFrame({"item": plain + formulas, "score": -1.5e-30}).cast({"item": pl.Categorical}), None)
    rows = list(csv.reader(capsys.readouterr().out.splitlines()))[1:]
    assert rows == [[text, "-1.5e-30"] for text in plain + ["'" + formula for formula in formulas]]


def test_csv_escapes_titles_and_headers_that_look_like_plain_ids(tmp_path):
    frame = pl.DataFrame({"item": ["-A1", "+1-2"], "title": ["-A1", "+1-2"], "reason_1_title": "-B", "=x": 1})
    write_table(frame, path := tmp_path / "out.csv")
    assert path.read_text() == "item,title,reason_1_title,'=x\n-A1,'-A1,'-B,1\n+1-2,'+1-2,'-B,1\n"
    assert read_table(path, ["item", "title"]).rows() == [("-A1", "-A1"), ("+1-2", "+1-2")]


def test_workbook_has_text_cells_and_no_formula(tmp_path):
    write_table(pl.DataFrame({"user": ["=1+1", "{=1}", "12"], "rank": [1, 2, None]}), tmp_path / "out.XLSX")
    with zipfile.ZipFile(tmp_path / "out.XLSX") as book:
        sheet = book.read("xl/worksheets/sheet1.xml").decode()
    assert "<f" not in sheet
    assert sheet.count('t="inlineStr"') == 5


def test_sheet_row_count_is_limited(tmp_path):
    with pytest.raises(DripError, match="1,048,575 rows"):
        write_table(pl.DataFrame({"rank": pl.int_range(1_048_576, eager=True)}), tmp_path / "out.xlsx")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_frames_are_released_and_an_interruption_keeps_the_old_file(write_file, tmp_path, suffix):
    def iter_frames():
        references = []
        for _ in range(5):
            frame = pl.DataFrame({"user": ["a"]})
            references.append(weakref.ref(frame))
            yield frame
        assert not any(reference() is not None for reference in references[:-1])
        raise KeyboardInterrupt

    target = write_file("old", f"out{suffix}")
    with pytest.raises(KeyboardInterrupt):
        write_table(iter_frames(), target)
    assert list(tmp_path.iterdir()) == [target]
    assert target.read_text() == "old"


def test_full_disk_raises_file_error(tmp_path):
    script = f"""
import pathlib, resource, polars as pl, driprec.errors, driprec.io.writer as writer
frame = pl.DataFrame({{"user": pl.int_range(2000, eager=True).hash().cast(pl.String)}})
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
for suffix in {SUFFIXES}:
    try:
        writer.write_table((frame.select(pl.col("user").hash(n)) for n in range(9)), pathlib.Path("out" + suffix))
    except driprec.errors.FileError as error:
        print(error)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout.count("Cannot write"), result.stderr) == (4, "")
    assert not list(tmp_path.iterdir())


def test_unknown_suffix_and_missing_extra_are_rejected(tmp_path, monkeypatch):
    with pytest.raises(DripError, match=r"\.csv, \.parquet"):
        check_format(tmp_path / "out.txt")
    monkeypatch.setitem(sys.modules, "xlsxwriter", None)
    with pytest.raises(DripError, match="'excel' extra"):
        check_format(tmp_path / "out.xlsx")
