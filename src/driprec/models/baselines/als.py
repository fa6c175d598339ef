"""Alternating least squares on the pooled catalogue, by the implicit library."""

from typing import Any, ClassVar

from pydantic import PositiveFloat, PositiveInt
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

from driprec.data.matrix import InteractionMatrix
from driprec.metrics import compute_accuracy
from driprec.models.base import FitResult, Resources, TrainingData
from driprec.models.baselines.common import Baseline
from driprec.runtime.scorer import Scorer, TableScorer

_INITIAL_REGULARISATION = 100.0


class Als(Baseline):
    """Matrix factorization by alternating least squares, with all domains as one catalogue."""

    factors: PositiveInt = 64
    alpha: PositiveFloat = 10
    iterations: PositiveInt = 15
    regularisation: PositiveFloat | None = None
    """None selects it on the validation users, because accuracy is very sensitive to it."""

    space: ClassVar[dict[str, list[Any]]] = {"factors": [16, 32, 64, 128], "alpha": [2.0, 5.0, 10.0, 20.0, 40.0]}

    def estimate_memory(self, interactions: InteractionMatrix) -> int:
        """Two models exist during the search, and implicit makes a scaled and a transposed copy of the matrix."""
        return 12 * sum(interactions.matrix.shape) * self.factors + 24 * interactions.matrix.nnz

    def fit(self, data: TrainingData, resources: Resources, seed: int) -> FitResult:
        self.check_memory(data.interactions)
        validation = data.validation
        if self.regularisation is not None or validation is None:
            return FitResult(self._fit_factors(data.interactions, self.regularisation or _INITIAL_REGULARISATION, seed))
        scores: dict[float, float] = {}
        best_scorer, best_exponent = None, 0.0

        def try_exponent(exponent: float) -> bool:
            """Fit with the initial regularisation times 2 ** `exponent`, and return whether it is the best so far."""
            nonlocal best_scorer, best_exponent
            if exponent in scores:
                return False
            scorer = self._fit_factors(data.interactions, _INITIAL_REGULARISATION * 2**exponent, seed)
            scores[exponent] = float(compute_accuracy(scorer, validation).mean())
            if best_scorer is None or scores[exponent] > scores[best_exponent]:
                best_scorer, best_exponent = scorer, exponent
            return best_exponent == exponent

        # A line search by doubling or halving, then a half step. Halving tolerates one decrease, which may be noise.
        try_exponent(0)
        while best_exponent < 6 and try_exponent(best_exponent + 1):
            pass
        while min(scores) > -8 and best_exponent <= min(0, min(scores) + 1):
            try_exponent(min(scores) - 1)
        if not try_exponent(best_exponent + 0.5):
            try_exponent(best_exponent - 0.5)
        assert best_scorer is not None
        return FitResult(best_scorer, {"regularisation": round(_INITIAL_REGULARISATION * 2**best_exponent, 2)})

    def _fit_factors(self, interactions: InteractionMatrix, regularisation: float, seed: int) -> Scorer:
        from implicit.cpu.als import AlternatingLeastSquares

        with threadpool_limits(1, "blas"):  # implicit has its own thread pool
            model = AlternatingLeastSquares(
                self.factors, regularisation, self.alpha, iterations=self.iterations, random_state=seed
            )
            model.fit(csr_matrix(interactions.matrix), show_progress=False)
        return TableScorer(model.user_factors, model.item_factors, interactions.offsets)
