"""The log as of earlier days, labeled with what users then chose in new domains."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from driprec.data.activity import DAY
from driprec.data.splitting import Holdout
from driprec.models.base import TrainingData

_HORIZONS, _MIN_HORIZONS_PER_LOG = (90, 30, 7), 4
_MAX_SNAPSHOTS, _MAX_SNAPSHOT_USERS = 12, 5000
_MIN_HISTORY_FRACTION = 0.15  # of the interactions; the log before that is unlike the current one


@dataclass(frozen=True)
class Snapshot:
    day: int
    adopters: Holdout


def choose_horizon(data: TrainingData) -> int:
    """Return the requested horizon, or else the longest standard one that fits several times into the log."""
    assert data.activity is not None
    n_days = data.activity.end - data.activity.start
    return data.horizon_days or next(
        (days for days in _HORIZONS if n_days >= days * _MIN_HORIZONS_PER_LOG), _HORIZONS[-1]
    )


class Timeline:
    """Cuts dated training data at any day. An interaction is dated by its first row."""

    def __init__(self, data: TrainingData) -> None:
        assert data.activity is not None
        assert data.interactions.first_time is not None
        self.data, self.activity, interactions = data, data.activity, data.interactions
        start, end = self.activity.start, self.activity.end
        self.horizon_days = choose_horizon(data)
        # Undated interactions and early outliers count as of the first day.
        self.days = np.maximum((data.interactions.first_time // DAY).astype(np.int32), start)
        self.item_first_days = np.full(interactions.n_items, end, np.int32)
        np.minimum.at(self.item_first_days, interactions.matrix.indices, self.days)
        self.user_first_days, users = np.full(interactions.n_users, end, np.int32), np.flatnonzero(interactions.sizes)
        self.user_first_days[users] = np.minimum.reduceat(self.days, interactions.matrix.indptr[users])
        day_counts = np.bincount(self.days - start)
        self._active_days = np.flatnonzero(day_counts) + start
        self._fractions = np.r_[0, day_counts[day_counts > 0].cumsum()] / max(1, len(self.days))

    def get_fraction_before(self, day: int) -> float:
        return float(self._fractions[self._active_days.searchsorted(day)])

    def get_end_before(self, day: int) -> int:
        """Return the day after the last interaction before `day`. With yearly timestamps it can be months earlier."""
        return int(self._active_days[max(0, int(self._active_days.searchsorted(day)) - 1)]) + 1

    @cached_property
    def _entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The user, domain and first day of each pair with a history."""
        interactions = self.data.interactions
        users, domains = (part.astype(np.int32) for part in np.nonzero(interactions.seen))
        lengths = interactions.counts[users, domains]
        return users, domains, np.minimum.reduceat(self.days, lengths.cumsum() - lengths)

    @cached_property
    def is_entrant_row(self) -> np.ndarray:
        """For each interaction, whether its user entered its domain from another one at most a horizon earlier."""
        users, domains, entry_days = self._entries
        last_days = np.where(entry_days > self.user_first_days[users], entry_days + self.horizon_days, entry_days - 1)
        return self.days <= last_days.repeat(self.data.interactions.counts[users, domains])

    def count_active_non_members(self, day: int) -> np.ndarray:
        """For each domain, count the users without a history in it who were active in the horizon before `day`."""
        interactions, (users, domains, entry_days) = self.data.interactions, self._entries
        rows = np.flatnonzero((self.days >= day - self.horizon_days) & (self.days < day))
        is_active = np.diff(rows.searchsorted(interactions.matrix.indptr)) > 0
        return is_active.sum() - np.bincount(
            domains[is_active[users] & (entry_days < day)], minlength=interactions.n_domains
        )

    def find_adopters(self, day: int, stop: int, max_users: int) -> Holdout:
        """Return users with a history before `day`, with the known items they chose in new domains before `stop`."""
        tried = self.activity.find_tried(day, self.data.lapse_days)
        adopted = self.activity.find_active(day, stop) & ~tried
        rows = np.flatnonzero(adopted.any(axis=1) & (self.user_first_days < day))
        rows = rows[:: len(rows) // (4 * max_users) + 1]
        users = self.data.interactions.select_users(rows)
        assert users.first_time is not None
        is_label = (users.first_time >= day * DAY) & (users.first_time < stop * DAY)
        is_label &= adopted[rows][users.get_user_indices(), users.get_domain_indices()]
        labels = users.filter_interactions(is_label & (self.item_first_days[users.matrix.indices] < day), tried[rows])
        kept = np.flatnonzero(labels.sizes)
        known = users.truncate_at(day * DAY, tried[rows]).select_users(kept)
        return Holdout(rows[kept], known, labels.select_users(kept), ~known.tried).sample_users(max_users)

    def truncate_at(self, day: int) -> TrainingData:
        """Return the data as of the start of `day`. Later users and items keep their indices, with no interactions."""
        interactions = self.data.interactions.truncate_at(
            day * DAY, self.activity.find_tried(day, self.data.lapse_days)
        )
        activity = self.activity.truncate_at(day)
        return replace(self.data, interactions=interactions, activity=activity)

    def build_snapshots(self) -> list[Snapshot]:
        """Return snapshots in order of date, at most a horizon apart."""
        day, horizon_days, snapshots = self.activity.end, self.horizon_days, []
        stride = max(1, int(np.clip((day - self.activity.start) / _MAX_SNAPSHOTS, horizon_days / 4, horizon_days)))
        # The latest snapshots are closer together, so that a recent change reaches the labels.
        for divisor in (4, 4, 2, *[1] * (_MAX_SNAPSHOTS - 3)):
            day = self.get_end_before(day) - max(1, stride // divisor)
            if self.get_fraction_before(day) < _MIN_HISTORY_FRACTION:
                break
            adopters = self.find_adopters(day, min(day + horizon_days, self.activity.end), _MAX_SNAPSHOT_USERS)
            if len(adopters.rows):
                snapshots.append(Snapshot(day, adopters))
        return snapshots[::-1]
