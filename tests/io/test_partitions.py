import polars as pl
import pytest
from polars.testing import assert_frame_equal

from driprec.errors import FileError
from driprec.io.partitions import check_output_directory, write_parts
from driprec.io.reader import read_table

USERS = pl.DataFrame({"user": ["007", "a", "b", "c", "d"]})


def test_parts_replace_a_file_or_an_earlier_export(tmp_path):
    (target := tmp_path / "out.parquet").write_text("an earlier export")
    for table, part_count in ((USERS, 3), (USERS[:1], 1), (USERS[:0], 1)):
        write_parts([table], target, part_rows=2)
        assert_frame_equal(pl.read_parquet(target), table)
        assert_frame_equal(read_table(target, ["user"]), table)
        assert len(list(target.iterdir())) == part_count + 1
        assert list(tmp_path.iterdir()) == [target]


def test_interruption_keeps_the_earlier_export_and_removes_stale_copies(tmp_path, write_file):
    def iter_frames():
        yield USERS[:1]
        raise KeyboardInterrupt

    write_parts([USERS], target := tmp_path / "out")
    write_file("part of a killed export", ".0123abcd.out/drip-000000.parquet")
    with pytest.raises(KeyboardInterrupt):
        write_parts(iter_frames(), target)
    assert_frame_equal(pl.read_parquet(target), USERS)
    assert list(tmp_path.iterdir()) == [target]


def test_directory_with_other_files_is_not_replaced(tmp_path, write_file):
    other_file = write_file("another program's output", "out/part-00000.parquet")
    with pytest.raises(FileError, match="not from an export"):
        check_output_directory(other_file.parent)
    with pytest.raises(FileError, match="The complete export is in"):
        write_parts([USERS], other_file.parent)
    assert list(other_file.parent.iterdir()) == [other_file]
    assert_frame_equal(pl.read_parquet(*tmp_path.glob("out.*")), USERS)
