"""Backtests: train on the rows before a date, and score what users chose after it."""

import hashlib
from typing import Any

import numpy as np
import torch
from scipy.special import expit

from driprec.data.activity import DAY, format_day
from driprec.data.dataset import Log, find_ids
from driprec.data.features import NO_FEATURES, FeatureTables
from driprec.data.matrix import build_interaction_matrix
from driprec.data.splitting import Holdout
from driprec.data.summary import find_dataset_error
from driprec.errors import InsufficientDataError, ParameterError
from driprec.evaluation.audiences import compute_audience_metrics
from driprec.evaluation.protocol import Protocol, compute_adoption_logits, compute_log_fingerprint
from driprec.models.base import Resources
from driprec.pipeline import PipelineResult, build_training_data
from driprec.runtime.drip import DripScorer


class Backtest(Protocol):
    """`log` has only the rows before midnight UTC at the start of `day`.

    With `hide_horizon`, methods are fitted as `fit` is without a horizon, and still scored over `horizon_days`.
    """

    def __init__(
        self,
        full_log: Log,
        day: int,
        horizon_days: int | None,
        device: torch.device,
        hide_horizon: bool = False,
        tables: FeatureTables = NO_FEATURES,
    ) -> None:
        activity, self.date = full_log.require_activity("`split_at`"), format_day(day)
        if full_log.filtered_by_count:
            message = "`min_user_rows` and `min_item_rows` would let later rows select the training data. Omit them."
            raise ParameterError(message, "split_at", self.date)
        if not activity.start < day < activity.end or day + (horizon_days or 0) > activity.end:
            raise ParameterError(
                f"The log runs from {format_day(activity.start)} to {format_day(activity.end - 1)}, and `split_at` is "
                f"{self.date}. Choose a date within the log, and a `horizon` that ends by its last day.",
                "split_at",
                self.date,
            )
        self.log, self.day, self.resources = full_log.truncate_at(day), day, Resources(device)
        if find_dataset_error(self.log):
            message = f"No user was in two domains before {self.date}. Choose a later `split_at`."
            raise InsufficientDataError(find_dataset_error(full_log) or message, "split_at", self.date)
        self.log, features = tables.align_with(self.log)
        self.data = build_training_data(self.log, None if hide_horizon else horizon_days, features)
        self.stop_day = day + horizon_days if horizon_days else activity.end
        rows = find_ids(full_log.users, self.log.users)
        self._activity = activity.reindex_axes(rows, full_log.catalog.find_domains(self.log.catalog.domains))
        self._build_holdouts(full_log, rows)

        digest = hashlib.sha256(compute_log_fingerprint(full_log).encode())
        for array in (full_log.histories.first_time, activity.users, activity.domains, activity.days):
            digest.update(np.ascontiguousarray(array).data)
        self.fingerprint = f"{digest.hexdigest()} {day} {self.stop_day} {self.data.horizon_days} {full_log.rule}"
        self.fingerprint += tables.compute_fingerprint()

    def _find_adoptions(self, stop_day: int) -> np.ndarray:
        return self._activity.find_active(self.day, stop_day) & ~self.log.histories.tried

    def _build_holdouts(self, full_log: Log, rows: np.ndarray) -> None:
        """Divide what users with a history chose in adopted domains into items with and without earlier rows."""
        past, full = self.log.histories, full_log.histories.select_users(rows)
        assert full.first_time is not None
        domains, items = (
            indices[full.matrix.indices] for indices in self.log.catalog.find_items(full_log.catalog.to_frame())
        )
        users = full.get_user_indices()
        is_label = (full.first_time >= self.day * DAY) & (full.first_time < self.stop_day * DAY) & (domains >= 0)
        is_label &= self._find_adoptions(self.stop_day)[users, domains] & (past.sizes > 0)[users]
        has_rows = np.append(past.count_item_users() > 0, False)[items]  # index −1 is an item outside the catalogue

        def build_holdout(is_scored: np.ndarray) -> Holdout:
            scored_rows = np.unique(users[is_scored])
            ground_truth = build_interaction_matrix(users[is_scored], items[is_scored], past.offsets, past.tried)
            known = past.select_users(scored_rows)
            return Holdout(scored_rows, known, ground_truth.select_users(scored_rows), ~known.tried)

        if not (is_label & has_rows).any():
            message = f"No known user chose a known item in a new domain after {self.date}. Choose another `split_at`."
            raise InsufficientDataError(message, "split_at", self.date)
        is_new = is_label & (items >= 0) & ~has_rows
        self.holdout = build_holdout(is_label & has_rows)
        self.new_item_holdout = build_holdout(is_new) if is_new.any() else None
        self.unknown_fraction, self.new_fraction = (items < 0)[is_label].mean(), is_new[is_label].mean()

    def describe_split(self) -> list[str]:
        return [
            f"Trained on the rows before {self.date}. Scored on the {len(self.holdout.rows):,} users who had "
            f"a history then and entered a new domain by {format_day(self.stop_day - 1)}.",
            f"{self.unknown_fraction:.0%} of what they chose there was unknown at the date, and is not scored.",
            *[f"{self.new_fraction:.0%} was listed but had no rows, and is scored as new items."]
            * bool(self.new_fraction),
        ]

    def score_audiences(self, name: str, result: PipelineResult) -> list[dict[str, Any]]:
        """Return each domain's metrics for the method's ranking of users, and for rankings by activity and recency."""
        past, head, scorer = self.log.histories, result.adoption, result.scorer
        if head is None:
            return []
        assert isinstance(scorer, DripScorer)
        logits = compute_adoption_logits(result, past, self.day)
        last_times = np.full(past.n_users, np.iinfo(np.int64).min // 2)
        np.maximum.at(last_times, past.get_user_indices(), np.asarray(past.first_time))
        rankings = {name: logits, "activity": past.sizes[:, None], "recency": last_times[:, None]}
        # Predicted counts are comparable only over the head's own horizon.
        has_forecast = head.horizon_days is not None and self.day + head.horizon_days <= self.stop_day
        n_days = head.horizon_days if has_forecast and head.horizon_days else self.stop_day - self.day

        records, adopted = [], self._find_adoptions(self.day + n_days)
        for index, domain in enumerate(self.log.catalog.domains):
            is_eligible = ~past.tried[:, index]
            if not 0 < adopted[:, index].sum() < is_eligible.sum():
                continue
            for ranking, all_scores in rankings.items():
                scores = np.broadcast_to(all_scores, adopted.shape)[is_eligible, index]
                is_forecast = all_scores is logits and has_forecast and not scorer.new_domains[index]
                records.append(
                    {"split_at": self.date, "ranking": ranking, "domain": domain, "days": n_days}
                    | compute_audience_metrics(scores, adopted[is_eligible, index])
                    | {"predicted": float(expit(scores).sum()) if is_forecast else None}
                )
        return records
