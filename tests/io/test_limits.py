import gzip
from compression import zstd

import pytest
import xlsxwriter

from driprec.errors import LimitError
from driprec.io.reader import read_table


@pytest.mark.parametrize("cell", ["XFD1048576", "Z1000000"])
def test_sheet_with_a_distant_cell_is_rejected(tmp_path, cell):
    with xlsxwriter.Workbook(tmp_path / "log.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column("A1", ["user", "u1"])
        sheet.write(cell, "x")
    with pytest.raises(LimitError, match="limit of 5,000,000 cells"):
        read_table(tmp_path / "log.xlsx", ["user"])


def test_formatted_empty_cell_does_not_extend_a_sheet(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "log.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column("A1", ["user", "u1"])
        sheet.write_blank("XFD1048576", None, workbook.add_format({"bold": True}))
    assert read_table(tmp_path / "log.xlsx", ["user"]).rows() == [("u1",)]


@pytest.mark.parametrize("cell", ['"column{}"', "c{}"])
def test_column_count_is_limited(write_file, cell):
    header = ",".join(["user", *map(cell.format, range(200_000))])
    with pytest.raises(LimitError, match="limit of 10,000 columns"):
        read_table(write_file(header + "\n"), ["user"])


def test_maximum_column_count_is_read(write_file):
    text = ",".join(["user", *(f'"c{index}"' for index in range(9999))]) + "\nu1" + ',""' * 9999
    assert read_table(write_file(text), ["user"]).rows() == [("u1",)]


@pytest.mark.parametrize(
    "prefix", ["", "user,note\nu1,", "user,note\n" + "u1,a\n" * 1000 + "u2,", '{"user": 1}\n{"a": "'], ids=range(4)
)
def test_line_length_is_limited(write_file, prefix):
    with pytest.raises(LimitError, match="limit of 10,000,000 characters"):
        read_table(write_file(prefix + "x" * 11_000_000), ["user"], block_rows=16)


@pytest.mark.parametrize(("module", "content"), [(gzip, b"x"), (zstd, b"u1\n")])
def test_expansion_of_a_compressed_file_is_limited(write_file, module, content):
    path = write_file(module.compress(b"user\n") + module.compress(content * 5_000_000) * 60)
    with pytest.raises(LimitError, match="limit of 250 MB"):
        read_table(path, ["user"])
