"""What a fit takes from the previous model: its forgotten users, and checks against an incomplete export."""

import math
import os
from pathlib import Path

import polars as pl

from driprec.data.activity import format_day
from driprec.data.dataset import Log
from driprec.errors import CheckError, ModelFileError, log_warning
from driprec.runtime.artifact import read_artifact, read_forgotten_users
from driprec.runtime.hashed_ids import HashedIds
from driprec.runtime.metadata import DomainRecord, ModelMetadata, Validation
from driprec.utils.text import normalize_name

MAX_DATA_DROP = 0.2
MAX_ACCURACY_DROP = 0.25
_STANDARD_ERRORS = 3
_COUNT_LABELS = {
    "users": "users in",
    "interactions": "interactions in",
    "tried_users": "users who count as having tried",
}
_MIN_DROP = 10  # users or rows; the counts of a tiny domain vary randomly


def read_previous_models(
    compare: ModelMetadata | str | os.PathLike[str] | None, replaces: str | os.PathLike[str] | None, allow_drop: bool
) -> tuple[ModelMetadata | None, HashedIds]:
    """Return the metadata to check the new model against, and the users forgotten in `compare` or `replaces`."""
    target = None if replaces is None else Path(replaces)
    forgotten = (target and read_forgotten_users(target)) or HashedIds()
    if isinstance(compare, str | os.PathLike):
        path = Path(compare)
        compared = forgotten if path == target else read_forgotten_users(path)
        if allow_drop and compared is not None:
            return None, forgotten | compared
        compare = read_artifact(path).metadata
    if compare is not None:
        return None if allow_drop else compare, forgotten | compare.forgotten
    if allow_drop or target is None or not target.exists() or not target.stat().st_size:
        return None, forgotten
    try:
        return read_artifact(target).metadata, forgotten
    except ModelFileError as error:
        message = (
            f"{target} is damaged or not a driprec model. Choose another file, or pass `allow_drop` to replace it."
        )
        raise ModelFileError(message, "replaces", str(target)) from error


def check_data(previous: ModelMetadata, log: Log, domains: pl.DataFrame, stalled_domains: dict[int, int]) -> None:
    """`domains` is the summary of `log`, and `stalled_domains` maps a domain index to its last day."""
    rows = {normalize_name(row["domain"]): row | {"index": index} for index, row in enumerate(domains.to_dicts())}
    drops = []
    if previous.end_day is not None and not (log.activity or log.ignores_time):
        drops.append("the log has no timestamps, and the old model's had (`ignore_time` accepts this)")
    for record in previous.domains:
        row = rows.get(normalize_name(record.domain), {})
        for column, label in _COUNT_LABELS.items():
            before, after = getattr(record, column), row.get(column, 0)
            if before - after > max(before * MAX_DATA_DROP, _MIN_DROP if after else 0):
                drops.append(f"{label} {record.domain} fell from {before:,} to {after:,}")
                break
        if row.get("index") in stalled_domains and _was_active(
            previous, record, log, row["index"], row["interactions"]
        ):
            last_day = format_day(stalled_domains[row["index"]])
            drops.append(f"the rows of {record.domain} stop on {last_day}, while other domains continue")
    _raise_for_drops(drops)


def _was_active(previous: ModelMetadata, record: DomainRecord, log: Log, domain: int, interactions: int) -> bool:
    if record.is_stalled is not None:
        return not record.is_stalled
    if previous.end_day is None:
        return False
    # A format version 1 file does not record it, so it is inferred from the new log.
    previous_activity = log.require_activity("The check for stalled domains").truncate_at(previous.end_day)
    return record.interactions > interactions or domain not in previous_activity.find_stalled_domains()


def check_accuracy(previous: ModelMetadata, new: Validation | None) -> None:
    old = previous.validation
    if not old:
        return
    if not new or old.protocol != new.protocol:
        log_warning("Accuracy was not compared with the old model's, which has another validation protocol.")
        return
    expected = old.ndcg
    if new.protocol == "later-adoption" and new.popularity_ndcg < old.popularity_ndcg:
        expected *= new.popularity_ndcg / old.popularity_ndcg  # a harder period lowers the baseline too
    if expected - new.ndcg > max(_STANDARD_ERRORS * math.hypot(old.error, new.error), expected * MAX_ACCURACY_DROP):
        _raise_for_drops([f"validation NDCG@20 fell from {old.ndcg:.4f} to {new.ndcg:.4f}"])


def _raise_for_drops(drops: list[str]) -> None:
    if drops:
        raise CheckError(
            "Nothing was written, because of a sharp drop from the old model:\n"
            + "".join(f"  {drop}\n" for drop in drops)
            + "Check that the export is complete. If the drop is real, or a service has closed, pass `allow_drop`."
        )
