import numpy as np
import polars as pl
import pytest

from driprec.models.encoders.text import encode_words


def compute_cosines(*texts):
    words = encode_words(pl.Series(texts, dtype=pl.String))
    return (words @ words.T).toarray()


def test_worked_example():
    red, car = 1 + np.log(4 / 3), 1  # in two and in all three texts; "blue" is in one, and is omitted
    first, second = np.array([red, car]), np.array([red * (1 + np.log(2)), car])
    cosines = compute_cosines("Red car", "red, RED car!", "blue car", None)
    assert cosines[0, 1] == pytest.approx(first @ second / np.linalg.norm(first) / np.linalg.norm(second))
    assert cosines[0, 2] == pytest.approx(car / np.linalg.norm(first))
    assert not cosines[3].any()


@pytest.mark.parametrize(
    ("text", "related", "unrelated"),
    [
        ("東京旅行ガイド", "東京の地図", "京都と東北"),
        ("苹果手机壳", "华为手机", "机器人手册"),
        ("ＸＢＯＸ用ケーブル", "Xbox controller", "controller box"),
        ("हिन्दी किताब", "हिन्दी फ़िल्म", "हिना फ़िल्म"),
    ],
)
def test_related_texts_are_closer_in_any_script(text, related, unrelated):
    cosines = compute_cosines(text, related, unrelated)
    assert cosines[0, 1] > cosines[0, 2] + 0.1


def test_texts_with_no_shared_term_give_no_column():
    assert encode_words(pl.Series(["one", "two", "!!", None])).shape == (4, 0)
