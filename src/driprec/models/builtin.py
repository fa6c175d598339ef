"""The names of the built-in methods."""

from collections.abc import Callable

from driprec.models.baselines import register_baselines
from driprec.models.drip.ablations import register_ablations
from driprec.models.drip.estimator import Drip, PaperDrip


def register_builtin_methods(register_method: Callable[..., None]) -> None:
    """The groups whose names end in "-defaults" are what `evaluate` runs when no method is named."""
    register_method("drip", Drip, groups=("holdout-defaults", "backtest-defaults", "launch-defaults", "ablations"))
    register_method("drip-paper", PaperDrip, groups=("holdout-defaults", "paper", "ablations"))
    register_baselines(register_method)
    register_ablations(register_method)
