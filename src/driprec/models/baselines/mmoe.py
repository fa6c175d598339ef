"""MMOE (Ma et al. 2018): all domains share the experts, and each has its own gate."""

from collections.abc import Sequence

from torch import Tensor, nn

from driprec.data.matrix import InteractionMatrix
from driprec.models.baselines.multitask import Experts, Gate, MultiTaskMethod, MultiTaskNetwork, split_by_task


class MmoeNetwork(MultiTaskNetwork):
    def __init__(self, interactions: InteractionMatrix, factors: int, n_negatives: int, n_experts: int) -> None:
        super().__init__(interactions, factors, n_negatives)
        self.experts = Experts(n_experts, factors, factors)
        self.gates = nn.ModuleList(Gate(n_experts, factors, factors) for _ in range(interactions.n_domains))

    def mix_experts(self, inputs: Tensor, task_users: Sequence[Tensor]) -> list[Tensor]:
        task_inputs, outputs = split_by_task(inputs, task_users), split_by_task(self.experts(inputs), task_users)
        return [gate(*arguments) for gate, *arguments in zip(self.gates, task_inputs, outputs, strict=True)]


class Mmoe(MultiTaskMethod):
    """A multi-task network in which each domain mixes shared experts."""

    def build_network(self, interactions: InteractionMatrix) -> MmoeNetwork:
        return MmoeNetwork(interactions, self.factors, self.negatives, self.experts)
