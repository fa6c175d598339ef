"""The paper's protocol: hide whole domains of some users, and score their lists on the hidden interactions."""

import hashlib
from typing import Any

import torch

from driprec.data.dataset import Log
from driprec.data.features import NO_FEATURES, FeatureTables
from driprec.data.splitting import HELD_OUT_SHARE, draw_split
from driprec.data.summary import require_overlap
from driprec.errors import InsufficientDataError, ParameterError
from driprec.evaluation.protocol import Protocol, compute_log_fingerprint
from driprec.io.options import ReadOptions
from driprec.io.splits import read_split
from driprec.models.base import Resources, TrainingData


class HoldoutProtocol(Protocol):
    """Ignores timestamps. `split` is a table source; with None, the split is drawn from the log."""

    def __init__(
        self,
        log: Log,
        split: Any,
        held_out: float | None,
        part: str,
        device: torch.device,
        options: ReadOptions,
        tables: FeatureTables = NO_FEATURES,
    ) -> None:
        require_overlap(log)
        if split is not None and held_out is not None:
            raise ParameterError("`split` and `held_out` both select the held-out users. Give only one.", "held_out")
        data_fingerprint, (log, features) = compute_log_fingerprint(log), tables.align_with(log)
        interactions, fraction = log.histories.drop_timestamps(), HELD_OUT_SHARE if held_out is None else held_out
        self.log, self.part, self.resources = log, part, Resources(device)
        self.split = draw_split(interactions, fraction) if split is None else read_split(split, log, options)
        self.holdout = self.split.build_holdout(interactions, part)
        validation = (
            self.split.build_holdout(interactions, "validation") if len(self.split.rows["validation"]) else None
        )
        self.data = TrainingData(interactions.hide_domains(self.split.hidden), validation, features=features)
        if not len(self.data.interactions.find_overlapping_users()):
            raise InsufficientDataError("The split leaves no training user with two domains. Hold out fewer users.")
        tried_digest = hashlib.sha256(interactions.tried.tobytes()).hexdigest()
        self.fingerprints = {"data": data_fingerprint, "split": self.split.compute_fingerprint(log)}
        self.fingerprint = f"{self.fingerprints} {tried_digest} {part}{tables.compute_fingerprint()}"

    def describe_split(self) -> list[str]:
        n_held_out = sum(map(len, self.split.rows.values()))
        n_overlapping = len(self.log.histories.find_overlapping_users())
        lines = [
            f"Whole domains were hidden from {n_held_out:,} of the {n_overlapping:,} users who are in two or more. "
            f"The {len(self.holdout.rows):,} {self.part} users are scored, on all items of their untried domains."
        ]
        if self.part == "validation":
            lines.append("Methods select their settings on these users too, so the figures are biased upwards.")
        return lines
