"""Recommend items from the services that a user has not tried yet."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from driprec.errors import DripError as DripError

if TYPE_CHECKING:
    from driprec.api.campaign_files import write_campaign as write_campaign
    from driprec.api.campaigns import compute_adoption_paths as compute_adoption_paths
    from driprec.api.campaigns import fit_campaign_uplift as fit_campaign_uplift
    from driprec.api.campaigns import measure as measure
    from driprec.api.fitting import fit as fit
    from driprec.api.inspection import inspect_log as inspect_log
    from driprec.api.model import Model as Model
    from driprec.api.model import load as load
    from driprec.campaigns.uplift import fit_uplift as fit_uplift
    from driprec.campaigns.uplift import load_uplift as load_uplift
    from driprec.data.dataset import Log as Log
    from driprec.evaluation.api import evaluate as evaluate
    from driprec.evaluation.tuning import tune as tune
    from driprec.io.interactions import read_interactions as read_interactions
    from driprec.models.base import Capabilities as Capabilities
    from driprec.models.base import FitResult as FitResult
    from driprec.models.base import Method as Method
    from driprec.models.base import Resources as Resources
    from driprec.models.base import TrainingData as TrainingData
    from driprec.models.registry import register_method as register_method
    from driprec.runtime.scorer import Encoding as Encoding
    from driprec.runtime.scorer import Scorer as Scorer
    from driprec.runtime.scorer import VectorScorer as VectorScorer

# Each name is imported on first use, because PyTorch takes seconds to import and inference does not need it.
_EXPORTS = {
    "api.campaign_files": ["write_campaign"],
    "api.campaigns": ["compute_adoption_paths", "fit_campaign_uplift", "measure"],
    "api.fitting": ["fit"],
    "api.inspection": ["inspect_log"],
    "api.model": ["Model", "load"],
    "campaigns.uplift": ["fit_uplift", "load_uplift"],
    "data.dataset": ["Log"],
    "evaluation.api": ["evaluate"],
    "evaluation.tuning": ["tune"],
    "io.interactions": ["read_interactions"],
    "models.base": ["Capabilities", "FitResult", "Method", "Resources", "TrainingData"],
    "models.registry": ["register_method"],
    "runtime.scorer": ["Encoding", "Scorer", "VectorScorer"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = ["DripError", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'driprec' has no attribute {name!r}")
    return getattr(import_module(f"driprec.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
