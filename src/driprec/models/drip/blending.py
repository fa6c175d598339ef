"""The weights of a model's personalized parts relative to its prior, fitted to validation users by likelihood."""

from dataclasses import dataclass, replace

import numpy as np

from driprec.data.splitting import Holdout
from driprec.models.drip.prior import Prior
from driprec.runtime.drip import DripScorer
from driprec.runtime.encoders import MAX_BATCH_PAIRS
from driprec.training.logit import ChoiceData, fit_conditional_logit

_POPULAR_ITEMS, _MAX_PAIRS = 512, 3000
_ITEM_SCALES, _DOMAIN_SCALES = np.array([0.4, 2.5]), np.array([0.4, 1.5])
_MAX_NETWORK, _MAX_LINEAR = 0.85, 4


@dataclass(frozen=True)
class Blend:
    """With all values at zero, the model is its prior. The defaults apply when there are no validation users."""

    network_weight: float = 0.7
    linear_weight: float = 1
    domains_weight: float = 1
    browsing_offset: float = 0


AS_TRAINED = Blend(1, 0, 1)


def apply_blend(scorer: DripScorer, blend: Blend) -> DripScorer:
    """Scale the network's queries, the linear term and the domain head. The prior must be added afterwards."""
    assert scorer.query_projection is not None
    scales = np.full((scorer.query_projection.shape[1], 1), blend.linear_weight, np.float32)
    scales[: scorer.encoder.item_vectors.shape[1]] = blend.network_weight
    networks = tuple(
        {
            key: array * blend.domains_weight if key.startswith("domain_head") else array
            for key, array in weights.items()
        }
        for weights in scorer.networks
    )
    return replace(
        scorer,
        networks=networks,
        query_projection=scorer.query_projection * scales,
        browsing_offset=blend.browsing_offset,
    )


def fit_blend(scorer: DripScorer, prior: Prior, validation: Holdout) -> Blend:
    """`scorer` has every part at weight 1, and no prior."""
    validation = validation.sample_users(MAX_BATCH_PAIRS // validation.ground_truth.n_domains)
    encoding = scorer.encode(validation.known, validation.rows)
    labels = validation.ground_truth
    eligible = validation.eligible_domains
    width, default, item_choices = scorer.encoder.item_vectors.shape[1], Blend(), []
    max_pairs = -(-labels.seen.sum(axis=0) * _MAX_PAIRS // labels.seen.sum())
    for domain in range(labels.n_domains):
        # Lists consist of popular items, and the vectors of rare ones are mostly noise.
        items = labels.get_domain_slice(domain)
        offsets = prior.item_logits[items] + scorer.item_vectors[items, -1]
        popular = np.argsort(-offsets, stable=True)[:_POPULAR_ITEMS]
        chosen = labels.matrix[:, popular + items.start]
        users = np.flatnonzero(np.diff(chosen.indptr))[: max_pairs[domain]]
        queries, vectors = encoding.queries[users, domain], scorer.item_vectors[items][popular]
        features = np.stack(
            [(queries[:, part] @ vectors[:, part].T).ravel() for part in (slice(width), slice(width, -1))], 1
        )
        counts = chosen[users].toarray() / np.sqrt(labels.counts[users, domain, None], dtype=np.float32)
        item_choices.append(
            ChoiceData(
                features, np.full(len(users), len(popular)), counts.ravel(), np.tile(offsets[popular], len(users))
            )
        )
    network, linear = fit_conditional_logit(
        item_choices, np.array([default.network_weight, default.linear_weight]), _ITEM_SCALES
    )

    assert encoding.domain_weights is not None
    # Hiding a domain removes its rows, so hidden-domain labels say nothing about browsing.
    browsed = validation.known.seen & (validation.known.seen & labels.seen).any()
    features = np.stack([encoding.domain_weights[eligible], browsed[eligible]], 1)
    domain_choices = ChoiceData(
        features, eligible.sum(axis=1), np.sqrt(labels.counts[eligible]), prior.domain_logits[np.nonzero(eligible)[1]]
    )
    domains, browsing = fit_conditional_logit([domain_choices], np.array([default.domains_weight, 0]), _DOMAIN_SCALES)
    weights = np.clip(
        [network, linear * (scorer.linear_vectors is not None), domains], 0, [_MAX_NETWORK, _MAX_LINEAR, 1]
    )
    return Blend(*np.round([*weights, browsing], 2).tolist())
