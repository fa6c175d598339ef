import polars as pl

from driprec.utils.text import escape_controls, normalize_names


def test_control_characters_are_escaped():
    assert escape_controls("\x1b[31mZoë\n\x9b\u202e [bold]") == "\\x1b[31mZoë\\n\\x9b\\u202e [bold]"


def test_names_are_normalized_and_nulls_are_kept():
    assert normalize_names(pl.Series([" Vide\u0301o", "\uff34V", None])).to_list() == ["vid\u00e9o", "tv", None]
