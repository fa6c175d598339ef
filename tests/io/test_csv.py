"""Delimited text: dialects, header detection, column mapping and values."""

import polars as pl
import pytest

from driprec.errors import DataError, LimitError, ParameterError
from driprec.io.reader import read_table

ID_ROLES = ["user", "item", "domain"]
EXPECTED_ROWS = [("007", "NA", "books"), ("u2", "1234567890123456789", "games")]
TEXT = "user,item,domain\n007,NA,books\nu2,1234567890123456789,games\n"


def read_rows(source, roles=ID_ROLES, **options):
    return read_table(source, roles, (), options, block_rows=16).rows()


@pytest.mark.parametrize(
    "text",
    [
        *(TEXT.replace(",", separator) for separator in (",", ";", "\t", "|", " , ", ",\xa0")),
        *(TEXT.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n", "\n\n", ",,\n", "\n,,\n", "\n  \n")),
        *(
            title + TEXT
            for title in ("\ufeff", "sep=,\n", "Users, by item\n\n", '"Export\n', "#", "Customer\n", "A,,\n")
        ),
        TEXT.rstrip(),
        TEXT.replace("007", ' "007" '),
        TEXT.replace("books\n", "books,,\n"),
        TEXT.replace("domain\n", "domain,,\n"),
        TEXT.replace("books\n", "books\n\ufeffuser,item,domain\n"),
        TEXT.replace("user,item,domain", "Customer ID,product_id,CATEGORY"),
        TEXT.replace("user,item,domain", "user_id:token,item_id:token,domain:token"),
        ',domain,note,item,user\n0,books,"a,\n""b""",NA,007\n1,games,12" disc,1234567890123456789,u2\n',
    ],
)
def test_dialects_give_the_same_rows(write_file, text):
    assert read_rows(write_file(text)) == EXPECTED_ROWS
    assert read_rows(write_file(text), ["user"]) == [("007",), ("u2",)]


@pytest.mark.parametrize(
    "text",
    [
        "user_id,requested_by,scope\nu2824,customer,all\nu2224,customer,service\nu3052,support,all\n",
        "Member,note\nu2824,a;client;item;date\nu2224,action\nu3052,\n",
        "Opt-outs for March\nuid\nu2824\nu2224\nu3052\n",
    ],
)
def test_first_line_with_required_columns_is_the_header(write_file, text):
    assert read_rows(write_file(text), ["user"]) == [("u2824",), ("u2224",), ("u3052",)]


@pytest.mark.parametrize("text", ["a1\nb2\nuser\nv3\n", "a1,email\nuser,channel\nv3,sms\n", "id,by\na1,customer\n"])
def test_data_row_above_the_header_is_rejected(write_file, text):
    with pytest.raises(DataError, match="above the header, looks like a data row"):
        read_rows(write_file(text), ["user"])


def test_title_lines_are_counted(write_file, caplog):
    read_rows(write_file("Orders\nMarch 2024\n" + TEXT))
    assert "skipped 2 line(s) above the header" in caplog.text


@pytest.mark.parametrize("content", [b"", b"\n", b"\xef\xbb\xbf", b"\xff\xfe", b" \r\n\r\n"])
def test_file_with_no_header_is_rejected_unless_allowed(write_file, content):
    with pytest.raises(DataError, match=r"log\.csv: it is empty.*header: user"):
        read_table(write_file(content), ["user"])
    assert read_table(write_file(content), ["user"], allow_empty=True).schema == {"user": pl.String}


@pytest.mark.parametrize("text", ["user\n", "user", "[]"])
def test_header_alone_gives_an_empty_table(write_file, text):
    assert read_table(write_file(text), ["user"]).to_dict(as_series=False) == {"user": []}


def test_long_field_in_an_unused_column_is_read(write_file):
    assert read_rows(write_file('user,review\nu1,"' + "word\n" * 50_000 + '"\n'), ["user"]) == [("u1",)]


def test_tsv_keeps_quotes_within_a_title(write_file):
    assert read_rows(write_file('item\ttitle\n1\t"Heat" (1995)\n'), ["item", "title"]) == [("1", '"Heat" (1995)')]


@pytest.mark.parametrize("line", ["u,i", "u,i,books,more", 'u,"i,books', 'u,"i"x,books', "u,i\0,books", "Total: 50"])
@pytest.mark.parametrize("row_count", [0, 1100])
def test_malformed_row_is_reported_with_its_line(write_file, line, row_count):
    text = 'user,item,domain\n"a\nb",i,books\n\n' + "u,i,books\n" * row_count + line + "\nu,i,books\n"
    with pytest.raises(DataError, match=f"log.csv: line {row_count + 5} "):
        read_rows(write_file(text))


def test_short_row_is_rejected_even_if_it_has_the_requested_columns(write_file):
    with pytest.raises(DataError, match="line 3 has 3 field"):
        read_rows(write_file("user,item,domain,note\nu,i,books,x\nu,i,boo"))


@pytest.mark.parametrize("text", ['user,item,domain\n"u1,a,books\nu2",b,books\n', 'user\n"u1\nu2"\n'])
def test_rows_merged_by_two_stray_quotes_are_rejected(write_file, text):
    with pytest.raises(DataError, match="lines 2 to 3 form one row"):
        read_rows(write_file(text), ["user"])


def test_rows_with_an_empty_id_are_counted_or_rejected(write_file, caplog):
    path = write_file("user,name\nu1,Ann\n,Bob\n,\n  ,Cy\n")
    assert read_rows(path, ["user"]) == [("u1",)]
    assert "skipped 2 row(s) with an empty user, first at line 3" in caplog.text
    with pytest.raises(DataError, match="line 3 has an empty user"):
        read_table(path, ["user"], skip_incomplete=False)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "utf-8-sig", "utf-16-be"])
def test_unicode_encodings_need_no_option(write_file, encoding):
    assert read_rows(write_file("user\titem\r\nZoë\t1\r\n".encode(encoding)), ["user"]) == [("Zoë",)]


def test_legacy_encoding_needs_the_option(write_file):
    path = write_file("user\nZoë\n".encode("cp1252"))
    with pytest.raises(DataError, match="`encoding`"):
        read_rows(path, ["user"])
    assert read_rows(path, ["user"], encoding="cp1252") == [("Zoë",)]


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_unknown_encoding_is_rejected(write_file, encoding):
    with pytest.raises(ParameterError, match="unknown `encoding`") as caught:
        read_rows(write_file(TEXT), encoding=encoding)
    assert (caught.value.parameter, caught.value.value) == ("encoding", encoding)


def test_headerless_file_needs_column_names(write_file):
    path = write_file("007;NA;service\nu2;9;games\n")
    with pytest.raises(DataError, match=r"(?s)`columns`, as in user,item,domain.*007 \| NA \| service"):
        read_rows(path)
    assert read_rows(path, columns="item, user, domain") == [("NA", "007", "service"), ("9", "u2", "games")]


def test_column_names_do_not_turn_a_header_into_data(write_file):
    assert read_rows(write_file(TEXT), columns="item,user,domain") == EXPECTED_ROWS
    with pytest.raises(DataError, match="`item_column`"):
        read_rows(write_file(TEXT.replace("item", "thing")), columns="user,item,domain")


def test_two_candidate_columns_need_an_option(write_file):
    path = write_file("user_id,customer_id,item,domain\n1,2,3,books\n")
    with pytest.raises(DataError, match=r"(?s)'user_id' and 'customer_id'.*`user_column`.*1 \| 2 \| 3"):
        read_rows(path)
    assert read_rows(path, user_column="Customer ID") == [("2", "3", "books")]
    assert read_rows(path, ["item"]) == [("3",)]


def test_aliases_apply_where_the_named_column_is_absent(write_file):
    assert read_rows(write_file(TEXT), user_column="buyer") == EXPECTED_ROWS


def test_named_column_loses_its_default_role(write_file):
    assert read_rows(write_file("user,product,sku\nu,books,1\n"), domain_column="product") == [("u", "1", "books")]


def test_absent_optional_roles_and_unrequested_roles_are_omitted(write_file):
    table = read_table(write_file("user,rating,Rank,As Of\nu1,good,2,007\n"), ["user"], ["rank", "group", "as_of"])
    assert table.to_dicts() == [{"user": "u1", "rank": 2, "as_of": "007"}]


def test_other_columns_are_returned_as_numbers_or_text(write_file):
    path = write_file("uid,category,rating,age,zip\nu1,A,good,31,01234\nu2,,bad,NA,75001\n")
    assert read_table(path, ["user"], other_columns=True).to_dict(as_series=False) == {
        "user": ["u1", "u2"],
        "category": ["A", None],
        "rating": ["good", "bad"],
        "age": [31.0, None],
        "zip": ["01234", "75001"],
    }


@pytest.mark.parametrize("value", ["-1234,5", "-1,234.5", "-1.234,5", "-1\xa0234,5", "\N{MINUS SIGN}1234.5"])
def test_unambiguous_number_formats_are_read_in_any_column(write_file, value):
    table = read_table(write_file(f"user;score;spend\nu1;{value};{value}\n"), ["user", "score"], other_columns=True)
    assert table.rows() == [("u1", -1234.5, -1234.5)]


@pytest.mark.parametrize("value", ["#DIV/0!", "1,234", "inf"])
def test_value_that_turns_a_numeric_column_into_text_is_named(write_file, caplog, value):
    table = read_table(write_file("user;spend\n" + "u1;2.5\n" * 9 + f"u2;{value}\n"), ["user"], other_columns=True)
    assert table["spend"].to_list() == ["2.5"] * 9 + [value]
    assert f"'spend' is read as text, because {value!r} is not a number" in caplog.text


def test_ratings_may_have_a_decimal_comma_or_be_missing(write_file):
    path = write_file("user;rating\na;4,5\nb;\nc;NA\nd; 3 \n")
    assert read_rows(path, ["rating"]) == [(4.5,), (None,), (None,), (3.0,)]


@pytest.mark.parametrize(("role", "value"), [("rating", "good"), ("rating", "1,234"), ("rank", "1.5")])
def test_invalid_number_is_reported_with_its_line(write_file, role, value):
    with pytest.raises(DataError, match=f"line 3 has the {role} '{value}'"):
        read_rows(write_file(f"user;{role}\na;1\nb;{value}\n"), ["user", role])


@pytest.mark.parametrize("value", ["1.23457E+18", "-1.23457E+18", "1.2345678901234568e+18"])
def test_id_in_scientific_notation_is_rejected(write_file, value):
    with pytest.raises(DataError, match=r"line 3 .*lost digits"):
        read_rows(write_file(f"user\n1e5\n{value}\n"), ["user"])


def test_id_over_the_length_limit_is_rejected(write_file):
    with pytest.raises(LimitError, match=r"line 2 .*limit of 2,000"):
        read_rows(write_file("user\n" + "x" * 2001), ["user"])


def test_messages_escape_control_characters(write_file):
    with pytest.raises(DataError) as caught:
        read_rows(write_file("\x1b[2J,b\n", "\x1b[31m.csv"))
    assert "\x1b" not in str(caught.value)
    assert "\\x1b[2J" in str(caught.value)
