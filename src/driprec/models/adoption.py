"""Training of the adoption head, on all users including those who adopt nothing."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from driprec.data.activity import DAY
from driprec.data.matrix import InteractionMatrix
from driprec.data.summary import find_new_domains
from driprec.errors import InsufficientDataError, log_warning
from driprec.models.base import TrainingData
from driprec.models.snapshots import Timeline
from driprec.runtime.adoption import AdoptionHead, compute_activity_features, run_adoption_head
from driprec.runtime.encoders import Encoder
from driprec.training.backend import TorchBackend, TrainableWeights, initialize_linear
from driprec.training.loop import Adam, EarlyStopping, compute_one_cycle_factor, train

MIN_ADOPTIONS = 50
_HIDDEN_WIDTH, _BATCH_SIZE, _LEARNING_RATE, _WEIGHT_DECAY = 32, 512, 2e-2, 0.3
_MAX_SNAPSHOTS, _SNAPSHOTS_PER_HORIZON = 12, 3
_SNAPSHOT_HALF_LIFE = 2  # of the probability of sampling an example, in snapshots
_BATCH_PAIRS, _MAX_STEPS_PER_PACE = 3072, 100
_MAX_EXAMPLES = 100_000
_VALIDATION_FRACTION = 0.1
_CALIBRATION_PRIOR_STRENGTH = 10


@dataclass(frozen=True)
class AdoptionSnapshot:
    """A sample of users as of one day, with the domains that they then adopted."""

    histories: InteractionMatrix
    rows: np.ndarray
    day: int
    adopted: np.ndarray
    weights: np.ndarray
    """Users × domains: the inverse sampling probability, or zero for an ineligible domain."""


@dataclass(frozen=True)
class AdoptionExamples:
    snapshots: list[AdoptionSnapshot]
    """Latest first."""
    horizon_days: int | None
    """None if the label is whether a user has the domain."""

    def get_disjoint_snapshots(self) -> list[AdoptionSnapshot]:
        return self.snapshots[::_SNAPSHOTS_PER_HORIZON]


def build_adoption_examples(data: TrainingData, seed: int) -> AdoptionExamples:
    """Return examples for a forecast if the log has enough dated adoptions, or else for a resemblance score."""
    rng, interactions = np.random.default_rng(seed), data.interactions.drop_domains(find_new_domains(data.interactions))
    if data.activity:
        timeline = Timeline(replace(data, interactions=interactions))
        horizon_days, snapshots = timeline.horizon_days, _sample_snapshots(timeline, rng)
        count = sum(np.count_nonzero(each.weights * each.adopted) for each in snapshots[::_SNAPSHOTS_PER_HORIZON])
        if count >= MIN_ADOPTIONS:
            return AdoptionExamples(snapshots, horizon_days)
        reason = (
            f"A forecast over {horizon_days} days needs {MIN_ADOPTIONS} recent adoptions, and this log has {count}."
        )
        if data.horizon_days:
            raise InsufficientDataError(f"{reason} Change `horizon`, or omit it.", "horizon", horizon_days)
        log_warning(f"{reason} Audiences will have scores but no probabilities; another `horizon` may give them.")
    has_other_domain = interactions.seen.sum(axis=1, keepdims=True) > interactions.seen
    rows, weights = _sample_users(has_other_domain, interactions.tried, _MAX_EXAMPLES, rng)
    return AdoptionExamples(
        [AdoptionSnapshot(interactions.select_users(rows), rows, 0, interactions.tried[rows], weights)], None
    )


def _sample_snapshots(timeline: Timeline, rng: np.random.Generator) -> list[AdoptionSnapshot]:
    data, activity, horizon_days, snapshots = timeline.data, timeline.activity, timeline.horizon_days, []
    days = activity.end - horizon_days - np.arange(_MAX_SNAPSHOTS) * max(1, horizon_days // _SNAPSHOTS_PER_HORIZON)
    for day in days[days > activity.start].tolist():
        tried, adopted = activity.find_tried(day, data.lapse_days), activity.find_active(day, day + horizon_days)
        rows, weights = _sample_users(
            ~tried & (timeline.user_first_days < day)[:, None], adopted, _MAX_EXAMPLES // _MAX_SNAPSHOTS, rng
        )
        histories = data.interactions.select_users(rows).truncate_at(day * DAY, tried[rows])
        # Rows are -1 because a stored user vector encodes later interactions.
        snapshots.append(AdoptionSnapshot(histories, np.full(len(rows), -1), day, adopted[rows], weights))
    return snapshots


def _sample_users(
    eligible: np.ndarray, adopted: np.ndarray, limit: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Case-control sampling: keep the adopters, subsample the others, and return rows with their weights."""
    adopters = (eligible & adopted).any(axis=1)
    others = eligible.any(axis=1) & ~adopters
    n_adopters = min(adopters.sum(), limit // 2)
    n_others = min(limit - n_adopters, max(1000, 4 * n_adopters))
    probabilities = adopters * n_adopters / max(1, adopters.sum()) + others * min(1, n_others / max(1, others.sum()))
    rows = np.flatnonzero(rng.random(len(probabilities)) < probabilities)
    return rows, (eligible[rows] / probabilities[rows, None]).astype(np.float32)


def fit_adoption(
    encoder: Encoder, examples: AdoptionExamples, pace: float, device: torch.device, seed: int
) -> AdoptionHead:
    snapshots, horizon_days = examples.snapshots, examples.horizon_days
    rng, backend = np.random.default_rng(seed), TorchBackend(device)
    adopted = np.concatenate([each.adopted for each in snapshots])
    weights = np.concatenate([each.weights for each in snapshots])
    seen = np.concatenate([each.histories.seen for each in snapshots])
    activity = np.concatenate([compute_activity_features(each.histories, each.day, horizon_days) for each in snapshots])
    tokens = backend.from_numpy(
        np.concatenate([encoder.compute_tokens(each.histories, each.rows) for each in snapshots])
    )
    pair_indices = seen.cumsum(dtype=np.int32).reshape(seen.shape) - 1
    snapshot_indices = np.arange(len(snapshots)).repeat([len(each.rows) for each in snapshots])
    # Adoption rates drift, so each snapshot has its own intercept. Only the latest one is kept.
    drifts = np.array([_compute_log_odds(each.weights, each.adopted) for each in snapshots])
    drifts -= _compute_log_odds(weights, adopted)
    intercepts = (_compute_log_odds(weights, adopted, axis=0) + drifts[:, None]).astype(np.float32)
    head = TrainableWeights(_initialize_head(seen.shape[1], activity.shape[1], encoder.token_width, rng), device)
    head.tensors["domain_bias"].requires_grad_(False)

    def compute_logits(users: np.ndarray, use_tokens: bool = True) -> Tensor:
        pairs = pair_indices[users][seen[users]]
        inputs = backend.take_rows(tokens, pairs) if use_tokens else None
        logits = run_adoption_head(backend, head.tensors, activity[pairs], inputs, seen[users])
        return logits + backend.from_numpy(intercepts[snapshot_indices[users]])

    def compute_losses(users: np.ndarray, use_tokens: bool = True) -> Tensor:
        labels, label_weights = (backend.from_numpy(part[users].astype(np.float32)) for part in (adopted, weights))
        logits = compute_logits(users, use_tokens)
        return binary_cross_entropy_with_logits(logits, labels, label_weights, reduction="none").mean(1)

    def train_head(users: np.ndarray, stopping: EarlyStopping | None, use_tokens: bool) -> None:
        optimizer = Adam(head.parameters(), _LEARNING_RATE, _WEIGHT_DECAY, is_decoupled=True)
        recency = 0.5 ** (snapshot_indices[users] / _SNAPSHOT_HALF_LIFE)

        def iter_losses(_: int) -> Iterator[Tensor]:
            for step, batch in enumerate(rng.choice(users, (n_steps, batch_size), p=recency / recency.sum())):
                optimizer.learning_rate = _LEARNING_RATE * compute_one_cycle_factor(step, n_steps)
                yield compute_losses(batch, use_tokens).mean()

        train(head, iter_losses, optimizer, 1, stopping, "Adoption head")

    n_steps = max(40, round(pace * min(_MAX_STEPS_PER_PACE, (adopted * weights).any(axis=1).sum() ** 0.5)))
    batch_size = min(_BATCH_SIZE, _BATCH_PAIRS // seen.shape[1] + 64)
    train_head(np.arange(len(seen)), None, use_tokens=False)
    # The preference network is kept only if it clearly helps on other users, or in a later period.
    is_validation = snapshot_indices == 0 if horizon_days else rng.random(len(seen)) < _VALIDATION_FRACTION
    validation_users = np.flatnonzero(is_validation)
    training_users = np.flatnonzero(snapshot_indices >= _SNAPSHOTS_PER_HORIZON if horizon_days else ~is_validation)
    if len(validation_users) > 1 and len(training_users):
        for name, tensor in head.tensors.items():
            tensor.requires_grad_(tensor.requires_grad and not name.startswith("activity"))
        stopping = EarlyStopping(
            lambda: -_map_batches(compute_losses, validation_users), warm_up_epochs=-1, tolerance=-1
        )
        train_head(training_users, stopping, use_tokens=True)

    latest, domain_bias = np.flatnonzero(snapshot_indices == 0), intercepts[0]
    if horizon_days and len(latest):
        domain_bias = domain_bias + _calibrate_intercepts(
            _map_batches(compute_logits, latest), adopted[latest], weights[latest]
        )
    return AdoptionHead(head.to_numpy() | {"domain_bias": domain_bias.astype(np.float32)}, horizon_days)


def _initialize_head(
    n_domains: int, activity_width: int, token_width: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    shapes = {
        "domain_embedding": (n_domains, _HIDDEN_WIDTH),
        "domain_output": (n_domains, _HIDDEN_WIDTH),
        "shared_output": (_HIDDEN_WIDTH,),
        "domain_bias": (n_domains,),
    }
    return (
        initialize_linear(rng, "activity_input", activity_width, _HIDDEN_WIDTH // 2)
        | initialize_linear(rng, "activity_output", _HIDDEN_WIDTH // 2, 1)
        | initialize_linear(rng, "token_projection", n_domains, token_width, _HIDDEN_WIDTH, scale=0.3)
        | {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    )


@torch.no_grad()
def _map_batches(compute: Callable[[np.ndarray], Tensor], users: np.ndarray) -> np.ndarray:
    batches = np.array_split(users, len(users) // _BATCH_SIZE + 1)
    return torch.cat([compute(batch) for batch in batches]).numpy(force=True)


def _compute_log_odds(weights: np.ndarray, adopted: np.ndarray, axis: int | None = None) -> np.ndarray:
    return np.log(((weights * adopted).sum(axis=axis) + 0.5) / ((weights * ~adopted).sum(axis=axis) + 0.5))


def _calibrate_intercepts(logits: np.ndarray, adopted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the shift per domain that makes predicted adopters match actual ones, shrunk towards a common shift."""
    actual, common_shift, shifts = (weights * adopted).sum(axis=0), 0.0, np.zeros(logits.shape[1])
    for _ in range(8):
        common_shift += np.log((actual.sum() + 1) / ((weights * expit(logits + common_shift)).sum() + 1))
    for _ in range(8):
        predicted = (weights * expit(logits + common_shift + shifts)).sum(axis=0)
        shifts += np.log(
            (actual + _CALIBRATION_PRIOR_STRENGTH) / (predicted + _CALIBRATION_PRIOR_STRENGTH * np.exp(shifts))
        )
    return common_shift + shifts
