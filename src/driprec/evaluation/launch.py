"""A simulated launch: remove a domain's rows from training, and score lists in that domain."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from driprec.data.dataset import Log
from driprec.data.features import FeatureTables
from driprec.data.splitting import MAX_HELD_OUT_USERS, build_holdout
from driprec.data.summary import require_overlap
from driprec.errors import InsufficientDataError, validate_integer
from driprec.evaluation.audiences import compute_audience_metrics
from driprec.evaluation.protocol import Protocol, compute_adoption_logits, compute_log_fingerprint
from driprec.models.base import Resources, TrainingData
from driprec.pipeline import PipelineResult


class Launch(Protocol):
    """Ignores timestamps. `n_users` random users who share `domain` with another keep their rows in it."""

    def __init__(self, log: Log, domain: str, n_users: int, device: torch.device, tables: FeatureTables) -> None:
        require_overlap(log)
        self.domain = log.catalog.get_domain_index(domain)
        self.n_users = validate_integer("launch_users", n_users, 0, 2**31)
        self.scope, self.resources = log.catalog.domains[self.domain], Resources(device)
        histories, shared_users = log.histories, log.histories.find_overlapping_users()
        shared_users = np.random.default_rng(0).permutation(shared_users[histories.seen[shared_users, self.domain]])
        if len(shared_users) <= n_users:
            message = f"{self.scope} shares only {len(shared_users):,} user(s) with the other domains, so none is left"
            raise InsufficientDataError(f"{message} to score with `launch_users`={n_users}.", "launch_users", n_users)
        hidden = np.zeros_like(histories.tried)
        hidden[:, self.domain] = True
        hidden[shared_users[:n_users]] = False
        # The features are aligned with the reduced log, in which the domain is new, as `fit` would see it.
        self.log, features = tables.align_with(replace(log, histories=histories.hide_domains(hidden), activity=None))
        self.data = TrainingData(self.log.histories.drop_timestamps(), features=features)
        if not len(self.data.interactions.find_overlapping_users()):
            message = f"Without {self.scope}, no user is in two domains. A `launch` needs two other domains."
            raise InsufficientDataError(message, "launch", domain)

        catalog, rows = self.log.catalog, np.sort(shared_users[n_users:][-MAX_HELD_OUT_USERS:])
        self.domain, domains = catalog.get_domain_index(domain), log.catalog.find_domains(catalog.domains)
        is_known_domain = domains >= 0
        full = histories.reindex_items(
            catalog.find_items(log.catalog.to_frame())[1],
            catalog.offsets,
            histories.tried[:, domains] & is_known_domain,
        )
        full = replace(full.drop_timestamps(), attributes=self.data.interactions.attributes)
        self.holdout = build_holdout(full, rows, hidden[:, domains] & is_known_domain).restrict_to_domain(self.domain)
        self._is_member = full.tried[:, self.domain]
        self.fingerprint = (
            f"{compute_log_fingerprint(log)} launch {self.domain} {n_users} {tables.compute_fingerprint()}"
        )

    def describe_split(self) -> list[str]:
        kept = f", except those of {self.n_users:,} users" if self.n_users else ""
        n_items = np.diff(self.log.catalog.offsets)[self.domain]
        return [
            f"The rows of {self.scope} were removed from training{kept}. Its {n_items:,} items are ranked for "
            f"{len(self.holdout.rows):,} of its users, from their histories in the other domains."
        ]

    def score_audiences(self, name: str, result: PipelineResult) -> list[dict[str, Any]]:
        known = self.data.interactions
        is_eligible = (known.sizes > 0) & ~known.tried[:, self.domain]
        if result.adoption is None or not 0 < (is_member := self._is_member[is_eligible]).mean() < 1:
            return []
        rankings = {name: compute_adoption_logits(result, known, 0)[:, self.domain], "activity": known.sizes}
        return [
            {"split_at": None, "ranking": ranking, "domain": self.scope, "days": None}
            | compute_audience_metrics(scores[is_eligible], is_member)
            | {"predicted": None}
            for ranking, scores in rankings.items()
        ]
