"""Scoring of eligible users, audiences for one domain, and assignment to the control group."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real

import numpy as np
import polars as pl
from scipy.special import bdtr, expit

from driprec.data.activity import format_day
from driprec.data.matrix import InteractionMatrix
from driprec.errors import ParameterError, log_warning, validate_integer
from driprec.parallel.executor import Executor
from driprec.runtime.encoders import MAX_BATCH_PAIRS
from driprec.runtime.selection import UserSelection
from driprec.runtime.state import ModelState
from driprec.utils.progress import track_progress

GROUPS = ("treatment", "control")
_PRESELECTION_ALPHA = 1e-5

type UpliftScorer = Callable[[pl.Series, InteractionMatrix, np.ndarray], np.ndarray]
"""Maps a batch's ids, histories and users × domains adoption scores to uplifts of the same shape."""


@dataclass(frozen=True)
class Experiment:
    """The parameters that fix a campaign's groups. A campaign file repeats them in every row."""

    name: str
    control_share: float
    as_of: str | None

    @staticmethod
    def create(state: ModelState, day: int, control: float, campaign: str | None) -> Experiment:
        """The default name is the as-of date, which precedes `day`, or else an id of the undated model."""
        metadata = state.metadata
        as_of = None if metadata.end_day is None else format_day(day - 1)
        model_id = hashlib.sha256(metadata.model_dump_json(include={"trained_at", "seed"}).encode()).hexdigest()
        name = (as_of or f"model-{model_id[:12]}") if campaign is None else str(campaign)
        if not name or name != name.strip() or not name.isprintable():
            message = f"`campaign` must be printable text with no surrounding spaces, got {name!r}."
            raise ParameterError(message, "campaign", campaign)
        return Experiment(name, validate_share("control", control, allow_zero=True), as_of)

    def find_treated(self, users: pl.Series) -> np.ndarray:
        return hash_users(users, self.name) >= self.control_share

    def draw_groups(self, users: pl.Series) -> np.ndarray:
        """As `find_treated`, with a warning if `users` were already selected by their group under this name."""
        is_treated = self.find_treated(users)
        control_count = np.count_nonzero(~is_treated)
        if len(users) and bdtr(control_count, len(users), self.control_share) < _PRESELECTION_ALPHA:
            log_warning(
                f"Only {control_count:,} of the {len(users):,} users are in the control group of {self.name}, as when "
                "`users` is that campaign's treatment group. It could not be measured. Give a new `campaign`."
            )
        return is_treated


@dataclass(frozen=True)
class Candidates:
    """Users in the order of their ids. The arrays are users × domains, with NaN where the user has tried the domain."""

    users: pl.Series
    scores: np.ndarray
    uplifts: np.ndarray | None


def validate_share(parameter: str, value: object, allow_zero: bool = False, allow_one: bool = False) -> float:
    share = float(value) if isinstance(value, Real) and not isinstance(value, bool) else np.nan
    if not (0 < share < 1 or (allow_zero and share == 0) or (allow_one and share == 1)):
        limits = f"{'at least' if allow_zero else 'above'} 0 and {'at most' if allow_one else 'below'} 1"
        raise ParameterError(f"`{parameter}` must be a share, {limits}, got {value!r}.", parameter, value)
    return share


def hash_users(users: Iterable[str], campaign: str) -> np.ndarray:
    """Return a uniform value in [0, 1) for each user, which depends only on the user id and `campaign`."""
    prefix = hashlib.sha256(campaign.encode(errors="surrogatepass")).digest()
    digests = b"".join(hashlib.sha256(prefix + user.encode()).digest()[:8] for user in users)
    return np.frombuffer(digests, ">u8") / 2.0**64


def build_audience(
    state: ModelState,
    selection: UserSelection,
    domain: int,
    n: int | None,
    control: float,
    campaign: str | None,
    executor: Executor,
) -> pl.DataFrame:
    if n is not None:
        validate_integer("n", n, 1, 10**10)
    experiment = Experiment.create(state, selection.day, control, campaign)
    candidates = score_candidates(state, selection, [domain], executor)
    table = pl.DataFrame({"user": candidates.users, "score": candidates.scores[:, 0]}).drop_nans("score")
    if n is not None and len(table) < n:
        log_warning(f"Only {len(table):,} user(s) can be invited to {state.catalog.domains[domain]}.")
    table = table.sort("score", descending=True, maintain_order=True)[:n]
    if not control:
        return format_audience(table, state, domain, None)
    return format_audience(
        table.with_columns(is_treated=experiment.draw_groups(table["user"])), state, domain, experiment
    )


def format_audience(table: pl.DataFrame, state: ModelState, domain: int, experiment: Experiment | None) -> pl.DataFrame:
    """Return an audience, or with `experiment` a campaign file, from ranked (user, score, is_treated) rows."""
    columns = {"rank": pl.int_range(1, pl.len() + 1), "score": pl.col("score")}
    if experiment:
        columns["group"] = pl.when("is_treated").then(pl.lit(GROUPS[0])).otherwise(pl.lit(GROUPS[1]))
    if state.has_forecast(domain):
        columns["probability"] = pl.lit(pl.Series(expit(table["score"].to_numpy())))
    if experiment:
        columns |= {
            "domain": pl.lit(state.catalog.domains[domain]),
            "campaign": pl.lit(experiment.name),
            "control_share": pl.lit(experiment.control_share),
            "as_of": pl.lit(experiment.as_of, pl.String),
        }
    return table.select("user", **columns)


def score_candidates(
    state: ModelState,
    selection: UserSelection,
    domains: Sequence[int],
    executor: Executor,
    score_uplift: UpliftScorer | None = None,
) -> Candidates:
    """Score `selection` for `domains`. Users who are neither stored nor have a history are left out."""
    batch_size = MAX_BATCH_PAIRS // len(state.catalog.domains)
    starts = range(0, max(1, len(selection)), batch_size)
    results = executor.map_batches(partial(_score_batch, state, selection, domains, score_uplift, batch_size), starts)
    batches = [batch for _, batch in zip(track_progress(starts, "Scoring users"), results, strict=True)]
    is_known, scores, *uplifts = map(np.concatenate, zip(*batches, strict=True))
    if unknown_count := np.count_nonzero(~is_known):
        log_warning(
            f"{unknown_count:,} user(s) are unknown to the model, and are left out. Give their rows with `history`."
        )
    for domain in domains:
        if state.new_domains[domain] and not state.scorer.content_domains[domain]:
            name = state.catalog.domains[domain]
            log_warning(
                f"{name} has too few shared users to learn from, so its audience falls back to users' activity."
            )
    order = selection.ids.arg_sort().to_numpy()
    order = order[is_known[order]]
    return Candidates(selection.ids.gather(order), scores[order], uplifts[0][order] if uplifts else None)


def _score_batch(
    state: ModelState,
    selection: UserSelection,
    domains: Sequence[int],
    score_uplift: UpliftScorer | None,
    size: int,
    start: int,
) -> list[np.ndarray]:
    batch = selection.build_batch(state, start, size)
    histories = batch.histories
    is_known = (selection.rows[start : start + size] >= 0) | histories.tried.any(axis=1) | histories.seen.any(axis=1)
    scores = state.score_adoption(histories, batch.rows, selection.day)[:, domains].astype(np.float64)
    scores[histories.tried[:, domains]] = np.nan
    return [is_known, scores, *([score_uplift(batch.ids, histories, scores)] if score_uplift else [])]
