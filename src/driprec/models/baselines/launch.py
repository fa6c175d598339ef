"""Baselines for a domain with no interactions."""

from typing import ClassVar

import numpy as np
from scipy.sparse import csr_array

from driprec.data.matrix import InteractionMatrix
from driprec.errors import ParameterError
from driprec.models.base import Capabilities, FitResult, Method, Resources, TrainingData
from driprec.models.encoders.text import encode_words
from driprec.runtime.encoders import normalize_rows
from driprec.runtime.scorer import Encoding, Scorer, TableScorer

_RANDOM_WIDTH = 16


class RandomOrder(Method):
    """A random order, drawn separately for each user."""

    capabilities: ClassVar[Capabilities] = Capabilities(can_refit=False, is_personalized=False)

    def fit(self, data: TrainingData, resources: Resources, seed: int) -> FitResult:
        rng, interactions = np.random.default_rng(seed), data.interactions
        users, items = (rng.standard_normal((size, _RANDOM_WIDTH), np.float32) for size in interactions.matrix.shape)
        return FitResult(TableScorer(users, normalize_rows(items), interactions.offsets))


class TfIdf(Method):
    """The product of an item's TF-IDF vector with the sum of those of the user's items."""

    capabilities: ClassVar[Capabilities] = Capabilities(serves_new_histories=True, can_refit=False, requires_text=True)

    def fit(self, data: TrainingData, resources: Resources, seed: int) -> FitResult:
        if (texts := data.features.texts) is None:
            raise ParameterError("tfidf needs item text. Give `items` with titles or `text_column`.", "items")
        words = resources.cache.get_or_build("words", lambda: encode_words(texts))
        return FitResult(_TfIdfScorer(words, data.interactions))


class _TfIdfScorer(Scorer):
    def __init__(self, words: csr_array, interactions: InteractionMatrix) -> None:
        self.words = words
        self.postings = [
            words[interactions.get_domain_slice(index)].T.tocsr() for index in range(interactions.n_domains)
        ]

    def encode(self, histories: InteractionMatrix, rows: np.ndarray) -> Encoding:
        return Encoding(histories.matrix @ self.words)

    def score(self, encoding: Encoding, users: slice, domain: int, out: np.ndarray) -> None:
        out[:] = (encoding.queries[users] @ self.postings[domain]).toarray()
