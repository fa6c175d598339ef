"""PLE (Tang et al. 2020): two levels of experts, some shared and some private to a domain."""

from collections.abc import Sequence

from pydantic import PositiveInt
from torch import Tensor, nn

from driprec.data.matrix import InteractionMatrix
from driprec.models.baselines.multitask import Experts, Gate, MultiTaskMethod, MultiTaskNetwork, split_by_task


class Level(nn.Module):
    def __init__(self, n_domains: int, n_experts: int, input_width: int, factors: int) -> None:
        super().__init__()
        self.shared = Experts(n_experts, input_width, factors)
        self.private = nn.ModuleList(Experts(n_experts, input_width, factors) for _ in range(n_domains))
        self.gates = nn.ModuleList(Gate(2 * n_experts, input_width, factors) for _ in range(n_domains))


class PleNetwork(MultiTaskNetwork):
    def __init__(self, interactions: InteractionMatrix, factors: int, n_negatives: int, n_experts: int) -> None:
        super().__init__(interactions, factors, n_negatives)
        self.first, self.last = (Level(interactions.n_domains, n_experts, n * factors, factors) for n in (1, 2))
        # The last level's shared stream is unused, so only the first level has a shared gate.
        self.shared_gate = Gate((interactions.n_domains + 1) * n_experts, factors, factors)

    def mix_experts(self, inputs: Tensor, task_users: Sequence[Tensor]) -> list[Tensor]:
        first, last = self.first, self.last
        private, shared = [experts(inputs) for experts in first.private], first.shared(inputs)
        last_shared = last.shared(self.shared_gate(inputs, *private, shared))
        task_inputs, task_shared, task_last_shared = (
            split_by_task(values, task_users) for values in (inputs, shared, last_shared)
        )
        mixtures = []
        for domain, users in enumerate(task_users):
            stream = first.gates[domain](
                task_inputs[domain], private[domain].index_select(0, users), task_shared[domain]
            )
            mixtures.append(last.gates[domain](stream, last.private[domain](stream), task_last_shared[domain]))
        return mixtures


class Ple(MultiTaskMethod):
    """A multi-task network with two levels of shared and per-domain experts."""

    experts: PositiveInt = 1
    """The number of shared experts in each level, and of private experts for each domain."""

    def count_experts(self, n_domains: int) -> int:
        return (n_domains + 3) * self.experts

    def build_network(self, interactions: InteractionMatrix) -> PleNetwork:
        return PleNetwork(interactions, self.factors, self.negatives, self.experts)
