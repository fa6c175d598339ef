"""Reads a fixed split: the hidden domains of each validation and test user."""

from typing import Any

import numpy as np

from driprec.data.dataset import Log, find_ids
from driprec.data.splitting import PARTS, Split
from driprec.errors import DataError, build_unknown_name_error, log_warning
from driprec.io.options import ReadOptions
from driprec.io.reader import read_table


def read_split(source: Any, log: Log, options: ReadOptions) -> Split:
    table = read_table(source, ["user", "domain", "part"], options=options)
    for part in set(table["part"].fill_null("")) - set(PARTS):
        raise build_unknown_name_error("part", part, PARTS)
    rows, domains = find_ids(log.users, table["user"]), log.catalog.find_domains(table["domain"])
    seen = log.histories.seen
    is_absent = (rows < 0) | (domains < 0) | ~(log.histories.tried | seen)[rows, domains]
    if is_absent.any():
        user, domain, _ = table.row(int(is_absent.argmax()))
        raise DataError(
            f"{is_absent.sum():,} rows of the split are not in the data, such as user {user!r} in {domain!r}. "
            "Use the data that the split was made for, or omit `split`.",
            "split",
        )
    hidden = np.zeros_like(seen)
    hidden[rows, domains] = True
    parts = {part: np.unique(rows[(table["part"] == part).to_numpy()]) for part in PARTS}
    for row in np.intersect1d(parts["validation"], parts["test"]):
        raise DataError(f"The split has user {log.users[int(row)]!r} in both parts. Give each user one part.", "split")
    is_usable = (seen & hidden).any(axis=1) & (seen & ~hidden).any(axis=1)
    if count := (~is_usable[np.unique(rows)]).sum():
        log_warning(f"{count:,} users of the split are not scored: they have no remaining or no hidden interactions.")
    return Split(hidden, {part: users[is_usable[users]] for part, users in parts.items()})
