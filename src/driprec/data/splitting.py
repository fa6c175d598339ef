"""The paper's protocol: hold out entire domains of some users, and predict their items."""

import hashlib
from dataclasses import dataclass

import numpy as np
import polars as pl

from driprec.data.dataset import Log
from driprec.data.matrix import InteractionMatrix
from driprec.errors import InsufficientDataError, ParameterError, build_unknown_name_error
from driprec.utils.text import normalize_names

PARTS = ("validation", "test")
HELD_OUT_SHARE = 0.5
MAX_HELD_OUT_USERS = 50_000


@dataclass(frozen=True)
class Holdout:
    """Evaluation users, with their training interactions and their held-out interactions."""

    rows: np.ndarray
    known: InteractionMatrix
    ground_truth: InteractionMatrix
    eligible_domains: np.ndarray
    """Every domain that is untried in training. Using only the hidden domains would leak the ground truth."""

    def sample_users(self, n_users: int) -> Holdout:
        """Return at most `n_users` evenly spaced users."""
        if len(self.rows) <= n_users:
            return self
        users = np.arange(n_users) * len(self.rows) // n_users
        return Holdout(
            self.rows[users],
            self.known.select_users(users),
            self.ground_truth.select_users(users),
            self.eligible_domains[users],
        )

    def restrict_to_domain(self, domain: int) -> Holdout:
        """Return the single-target task: the users for whom `domain` is hidden, with no other eligible domain."""
        users = np.flatnonzero(self.ground_truth.seen[:, domain])
        eligible = np.tile(np.arange(self.ground_truth.n_domains) == domain, (len(users), 1))
        return Holdout(
            self.rows[users],
            self.known.select_users(users),
            self.ground_truth.select_users(users).hide_domains(~eligible),
            eligible,
        )


def build_holdout(histories: InteractionMatrix, rows: np.ndarray, hidden: np.ndarray) -> Holdout:
    """`hidden` is users × domains, for all users."""
    users = histories.select_users(rows)
    known = users.hide_domains(hidden[rows])
    return Holdout(rows, known, users.hide_domains(~hidden[rows]), ~known.tried)


def sample_proper_subsets(seen: np.ndarray, random: np.random.Generator, probability: float = 0.5) -> np.ndarray:
    """Sample a non-empty proper subset of each row of the mask `seen`, by rejection.

    Each element is included with `probability`; at 0.5 the subsets are uniform. Every row needs two true elements.
    """
    subsets = np.zeros_like(seen)
    pending = np.arange(len(seen))
    while len(pending):
        subsets[pending] = drawn = (random.random((len(pending), seen.shape[1])) < probability) & seen[pending]
        pending = pending[~drawn.any(axis=1) | (drawn == seen[pending]).all(axis=1)]
    return subsets


def sample_hidden_domains(histories: InteractionMatrix, n_users: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of `n_users` random overlapping users, and the users × domains mask of hidden domains."""
    random = np.random.default_rng(seed)
    rows = random.permutation(histories.find_overlapping_users())[:n_users]
    hidden = np.zeros_like(histories.tried)
    hidden[rows] = sample_proper_subsets(histories.seen[rows], random)
    return rows, hidden


@dataclass(frozen=True)
class Split:
    hidden: np.ndarray
    """Users × domains. Neither part is ever trained on."""
    rows: dict[str, np.ndarray]
    """The users of each part, sorted."""

    def build_holdout(self, histories: InteractionMatrix, part: str) -> Holdout:
        if part not in PARTS:
            raise build_unknown_name_error("part", part, PARTS)
        if not len(self.rows[part]):
            raise InsufficientDataError(f"The split has no {part} users. Add rows whose part is {part!r}.")
        return build_holdout(histories, self.rows[part], self.hidden)

    def to_frame(self, log: Log) -> pl.DataFrame:
        rows, domains = np.nonzero(self.hidden)
        return pl.DataFrame(
            {
                "user": log.users.gather(rows),
                "domain": log.catalog.domain_names.gather(domains),
                "part": pl.Series(PARTS).gather(np.isin(rows, self.rows["test"]).astype(np.int64)),
            }
        )

    def compute_fingerprint(self, log: Log) -> str:
        """Independent of the spelling of domains, which may change between exports."""
        table = self.to_frame(log)
        text = table.with_columns(normalize_names(table["domain"])).write_csv()
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def draw_split(histories: InteractionMatrix, share: float = HELD_OUT_SHARE) -> Split:
    """The split is a function of the data alone, so tuning never uses the test users of a later evaluation."""
    if not 0 < share < 1:
        raise ParameterError(f"`held_out` must be above 0 and below 1, got {share}.", "held_out", share)
    n_overlapping = len(histories.find_overlapping_users())
    n_users = min(int(n_overlapping * share), MAX_HELD_OUT_USERS)
    if n_users < 2:
        raise InsufficientDataError(
            f"Only {n_overlapping} users are in two or more domains: too few to hold some out. Use a larger log."
        )
    rows, hidden = sample_hidden_domains(histories, n_users, seed=0)
    return Split(hidden, {part: np.sort(half) for part, half in zip(PARTS, np.array_split(rows, 2), strict=True)})
