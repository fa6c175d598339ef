"""DRIP as a method: encoders, priors, network training, and the stages that follow."""

import math
from dataclasses import asdict, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from driprec.data.matrix import InteractionMatrix
from driprec.data.summary import find_new_domains
from driprec.errors import ParameterError
from driprec.models import attributes
from driprec.models.adoption import AdoptionExamples, fit_adoption
from driprec.models.base import Capabilities, FitResult, Resources, TrainingData, build_validator
from driprec.models.drip import postprocess
from driprec.models.drip.blending import AS_TRAINED, Blend, apply_blend, fit_blend
from driprec.models.drip.content import add_content
from driprec.models.drip.examples import build_examples
from driprec.models.drip.network import build_architecture, initialize_network
from driprec.models.drip.prior import Prior, build_static_prior, fit_time_priors
from driprec.models.drip.settings import DripSettings, PaperSettings
from driprec.models.drip.trainer import Trainer
from driprec.models.encoders.als import fit_als
from driprec.models.encoders.bpr import fit_bpr, get_shared_bpr
from driprec.models.encoders.pooled import (
    Factorization,
    build_pooled_encoder,
    choose_history_half_life,
    factorize_domains,
)
from driprec.models.snapshots import Snapshot, Timeline
from driprec.runtime.adoption import AdoptionHead
from driprec.runtime.calibration import MIN_INDEXED_ITEMS
from driprec.runtime.drip import DripScorer
from driprec.runtime.encoders import BprEncoder, Encoder
from driprec.training.loop import EarlyStopping
from driprec.utils.memory import require_memory

_MIN_FACTORS, _FACTORS_PER_ROOT_USER = 12, 0.53
_MIN_STEPS, _N_VALIDATIONS, _EPOCHS_PER_VALIDATION = 60, 3, 3
_REFIT_STEP_FRACTION, _REFIT_PEAK_FACTOR, _REFIT_ALS_ITERATIONS, _REFIT_BPR_EPOCHS = 0.2, 0.3, 2, 8
_BYTES_PER_INTERACTION = 40


class Checkpoint(NamedTuple):
    """A trained model before its post-training stages."""

    scorer: DripScorer
    prior: Prior
    factorization: Factorization | None
    linear_factors: np.ndarray | None
    """Item factors of one ALS over all domains. They cannot be a network input, because they encode its labels."""
    blend: Blend


class Drip(DripSettings):
    """The default model: a point-in-time prior, personalized by a network over the user's domains."""

    capabilities: ClassVar[Capabilities] = Capabilities(serves_new_histories=True, is_exportable=True)

    def fit(self, data: TrainingData, resources: Resources, seed: int) -> FitResult:
        # Ablations that change only how domains are merged share the result with their base method.
        key = ("drip", *self.model_dump().values(), seed)
        return resources.cache.get_or_build(key, lambda: self.train_model(data, resources, seed))

    def train_model(
        self,
        data: TrainingData,
        resources: Resources,
        seed: int,
        trainer_type: type[Trainer] = Trainer,
        domain: int | None = None,
    ) -> FitResult:
        """Ablations set another objective with `trainer_type`, or a single target `domain`."""
        new_domains = find_new_domains(data.interactions)
        known = replace(data, interactions=data.interactions.drop_domains(new_domains))
        interactions, rng = known.interactions, np.random.default_rng([seed, 1])
        self._require_memory(interactions)
        encoder, factorization = self._fit_encoder(known, resources, seed)
        shape = (interactions.n_domains, encoder.token_width, encoder.item_vectors.shape[1])
        networks = tuple(initialize_network(*shape, self, rng) for _ in range(self.networks))
        item_vectors = np.pad(encoder.item_vectors, [(0, 0), (0, 1)])
        scorer = DripScorer(
            encoder, build_architecture(self), networks, item_vectors, interactions.offsets, new_domains
        )
        scorer, prior, curve = self._train_network(trainer_type, scorer, known, resources, seed, domain)
        linear_factors, blend = None, AS_TRAINED

        choices: dict[str, Any] = {} if factorization is None else {"factors": factorization.als.shape[1]}
        if encoder.half_life_days:
            choices["history_half_life_days"] = round(encoder.half_life_days, 1)
        if self.linear_factors:
            width, iterations = self._get_linear_width(interactions), math.ceil(self.encoder_epochs / 2)
            linear_factors, blend = fit_als(interactions.matrix, width, iterations, seed), Blend()
        if self.blending and data.validation is not None:
            blend = fit_blend(postprocess.add_linear_term(scorer, linear_factors), prior, data.validation)
            choices |= {name: value for name, value in asdict(blend).items() if value or name.endswith("weight")}
        checkpoint = Checkpoint(scorer, prior, factorization, linear_factors, blend)
        return self._apply_stages(FitResult(scorer, choices, curve, checkpoint), data, seed)

    def refit(self, previous: FitResult, data: TrainingData, resources: Resources, seed: int) -> FitResult:
        """Continue every part briefly from its previous weights, and keep the blend."""
        scorer, _, factorization, linear_factors, blend = previous.checkpoint
        choices, curve = previous.choices, previous.curve
        del previous  # lets each old array be freed when it is replaced
        new_domains = find_new_domains(data.interactions)
        known = replace(data, interactions=data.interactions.drop_domains(new_domains))
        interactions, supplied = known.interactions, data.features.vectors
        encoder: Encoder
        if isinstance(scorer.encoder, BprEncoder):
            encoder = fit_bpr(interactions, self.factors, _REFIT_BPR_EPOCHS, resources, seed, scorer.encoder)
        else:
            assert factorization is not None
            factorization = factorize_domains(
                interactions, factorization, _REFIT_ALS_ITERATIONS, supplied, resources.executor, seed
            )
            encoder = replace(
                build_pooled_encoder(interactions, factorization, supplied),
                half_life_days=scorer.encoder.half_life_days,
            )
        shift = np.pad(encoder.item_vectors - scorer.encoder.item_vectors, [(0, 0), (0, 1)])
        scorer = replace(scorer, encoder=encoder, item_vectors=scorer.item_vectors + shift, new_domains=new_domains)
        trainer, prior = self._create_trainer(Trainer, scorer, known, resources, seed + 1)
        trainer.run_epochs(1, math.ceil(self._count_steps(trainer) * _REFIT_STEP_FRACTION), None, _REFIT_PEAK_FACTOR)
        scorer = trainer.build_scorer()
        del trainer, shift
        if linear_factors is not None:
            linear_factors = fit_als(
                interactions.matrix, linear_factors.shape[1], _REFIT_ALS_ITERATIONS, seed, linear_factors
            )
        checkpoint = Checkpoint(scorer, prior, factorization, linear_factors, blend)
        return self._apply_stages(FitResult(scorer, choices, curve, checkpoint), data, seed)

    def export_serving_parts(
        self, result: FitResult, data: TrainingData, examples: AdoptionExamples, resources: Resources, seed: int
    ) -> tuple[AdoptionHead, np.ndarray, np.ndarray | None]:
        """Return the rest of a model file: the adoption head, and the item weights and attribute terms of fallbacks."""
        scorer, prior = result.scorer, result.checkpoint.prior
        assert isinstance(scorer, DripScorer)
        popularity, sizes = _count_items(data), np.diff(scorer.offsets)
        if data.activity and self.time_prior and self.popularity_start:
            expected_counts = (
                np.exp(prior.item_logits + prior.domain_logits.repeat(sizes), dtype=np.float64) * popularity.sum()
            )
            popularity = np.where(scorer.new_domains.repeat(sizes), popularity, expected_counts)
        head = fit_adoption(scorer.encoder, examples, self.pace, resources.device, seed)
        if not self.attributes or data.interactions.attributes is None:
            return head, popularity, None
        head = attributes.add_adoption_logits(head, scorer, examples, data.interactions, seed)
        return head, popularity, attributes.fit_fallback_logits(data.interactions, seed)

    def _apply_stages(self, result: FitResult, data: TrainingData, seed: int) -> FitResult:
        """Return `result` with the scorer that the post-training stages derive from its checkpoint."""
        checkpoint: Checkpoint = result.checkpoint
        scorer, blend, interactions = checkpoint.scorer, checkpoint.blend, data.interactions
        transfer, neighbors = None, None
        scorer = postprocess.add_linear_term(scorer, checkpoint.linear_factors if blend.linear_weight else None)
        scorer = postprocess.add_prior(apply_blend(scorer, blend), checkpoint.prior)
        if self.cold_start:
            scorer = postprocess.rank_new_domains(scorer, _count_items(data))
            scorer, transfer, neighbors = add_content(scorer, interactions, data.features, self.content_factors, seed)
        if self.attributes and interactions.attributes is not None:
            scorer = replace(scorer, attribute_logits=attributes.fit_preference_logits(scorer, data, seed))
        if interactions.n_items >= MIN_INDEXED_ITEMS:  # otherwise a full scan at full width is as fast
            scorer = postprocess.reduce_rank(scorer, interactions, self.narrowing) if self.narrowing else scorer
            scorer = postprocess.add_index(scorer, interactions, seed) if self.index else scorer
        choices = result.choices | (asdict(transfer) if transfer else {})
        return replace(result, scorer=replace(scorer, neighbors=neighbors), choices=choices)

    def _train_network(
        self,
        trainer_type: type[Trainer],
        scorer: DripScorer,
        data: TrainingData,
        resources: Resources,
        seed: int,
        domain: int | None,
    ) -> tuple[DripScorer, Prior, list[tuple[int, float]]]:
        trainer, prior = self._create_trainer(trainer_type, scorer, data, resources, seed, domain)
        validator = build_validator(data, lambda: postprocess.add_prior(trainer.build_scorer(), prior), domain)
        if self.epochs is None:
            # One cycle is at its best when it ends, so an earlier point must be clearly better to be kept.
            stopping = EarlyStopping(validator, max_stale_checks=2, warm_up_epochs=-1, tolerance=2)
            curve = trainer.run_epochs(_N_VALIDATIONS, self._count_steps(trainer) // _N_VALIDATIONS, stopping, 1)
        else:
            max_stale_checks = math.ceil(self.patience / _EPOCHS_PER_VALIDATION)
            stopping = EarlyStopping(validator, _EPOCHS_PER_VALIDATION, max_stale_checks)
            curve = trainer.run_epochs(self.epochs, trainer.steps_per_pass, stopping, None)
        return trainer.build_scorer(), prior, curve

    def _create_trainer(
        self,
        trainer_type: type[Trainer],
        scorer: DripScorer,
        data: TrainingData,
        resources: Resources,
        seed: int,
        domain: int | None = None,
    ) -> tuple[Trainer, Prior]:
        """Return a trainer on masked and adoption examples, and the prior as of the end of `data`."""
        interactions, snapshots = data.interactions, list[Snapshot]()
        priors = [Prior(np.zeros(interactions.n_items, np.float32), np.zeros(interactions.n_domains, np.float32))]
        if self.popularity_start:
            priors = [build_static_prior(interactions)]
        if data.activity and (self.time_prior or self.adoption_examples):
            snapshots = (timeline := Timeline(data)).build_snapshots()
            is_timed = self.time_prior and self.popularity_start
            priors += fit_time_priors(timeline, snapshots, seed) if is_timed else priors * len(snapshots)
        snapshots, rows = snapshots if self.adoption_examples else [], interactions.find_overlapping_users()
        rows = rows if domain is None else rows[interactions.seen[rows, domain]]
        examples = build_examples(scorer.encoder, interactions, rows, snapshots, priors[: len(snapshots) + 1])
        return trainer_type(scorer, examples, self, resources.device, seed, domain), priors[-1]

    def _fit_encoder(self, data: TrainingData, resources: Resources, seed: int) -> tuple[Encoder, Factorization | None]:
        if self.encoder == "bpr":
            if data.features.vectors:
                raise ParameterError("`vectors` needs the als encoder of the default `method`, not bpr.", "vectors")
            return get_shared_bpr(data, resources, self, seed), None
        interactions, als_width = data.interactions, self._get_encoder_width(data.interactions)
        widths = als_width, round(als_width * self.spectral_share)

        def build_encoder() -> tuple[Encoder, Factorization]:
            zeros = Factorization(*(np.zeros((interactions.n_items, width), np.float32) for width in widths))
            factorization = factorize_domains(
                interactions, zeros, self.encoder_epochs, data.features.vectors, resources.executor, seed
            )
            encoder = build_pooled_encoder(interactions, factorization, data.features.vectors)
            half_life_days = (
                choose_history_half_life(encoder, interactions, data.activity.start) if data.activity else 0
            )
            return replace(encoder, half_life_days=half_life_days), factorization

        return resources.cache.get_or_build(("pooled", *widths, self.encoder_epochs, seed), build_encoder)

    def _count_steps(self, trainer: Trainer) -> int:
        """Few users need many passes, and many users need few."""
        n_users = np.count_nonzero(trainer.examples.prior_indices == 0)
        return max(_MIN_STEPS, round(self.pace * max(n_users**0.5, n_users / self.batch_size / 4)))

    def _get_encoder_width(self, interactions: InteractionMatrix) -> int:
        """Wider vectors help only if enough overlapping users show how they map between domains."""
        users_per_domain = interactions.seen[interactions.find_overlapping_users()].sum() / interactions.n_domains
        return min(self.factors, max(_MIN_FACTORS, 4 * round(users_per_domain**0.5 * _FACTORS_PER_ROOT_USER / 4)))

    def _get_linear_width(self, interactions: InteractionMatrix) -> int:
        return min(self.linear_factors, 2 * self._get_encoder_width(interactions))

    def _require_memory(self, interactions: InteractionMatrix) -> None:
        """The estimate excludes the log and is below measured peaks, so that only an infeasible fit is refused."""
        is_pooled, linear_width = self.encoder == "als", self._get_linear_width(interactions)
        width = self._get_encoder_width(interactions) * (1 + self.spectral_share) if is_pooled else self.factors
        logits_per_item = self.batch_size / interactions.n_domains if self.softmax == "full" else 0
        item_bytes = 4 * (4 * (width + linear_width) + logits_per_item)
        user_bytes = 4 * (linear_width if is_pooled else 4 * width) + 8 * interactions.n_domains
        n_interactions, n_users, n_items = interactions.matrix.nnz, interactions.n_users, interactions.n_items
        require_memory(
            int(_BYTES_PER_INTERACTION * n_interactions + item_bytes * n_items + user_bytes * n_users),
            f"Training on {n_interactions:,} interactions of {n_users:,} users with {n_items:,} items",
            "Set `effort` to fast, drop rare items with `min_item_rows`, or use a machine with more memory.",
        )


class PaperDrip(PaperSettings, Drip):
    """DRIP as published."""


def _count_items(data: TrainingData) -> np.ndarray:
    return data.interactions.count_item_users().astype(np.float64) + data.features.tie_breaks
