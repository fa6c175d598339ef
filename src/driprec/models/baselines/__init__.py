"""Comparison methods."""

from collections.abc import Callable

from driprec.models.baselines.als import Als
from driprec.models.baselines.bprmf import Bprmf
from driprec.models.baselines.catart import Catart
from driprec.models.baselines.ease import Ease
from driprec.models.baselines.emcdr import Emcdr
from driprec.models.baselines.item_knn import ItemKnn
from driprec.models.baselines.launch import RandomOrder, TfIdf
from driprec.models.baselines.mmoe import Mmoe
from driprec.models.baselines.ple import Ple
from driprec.models.baselines.popularity import EntrantPopularity, OverallPopularity, RecentPopularity
from driprec.models.baselines.ptupcdr import Ptupcdr
from driprec.models.baselines.unicdr import Unicdr


def register_baselines(register_method: Callable[..., None]) -> None:
    register_method("als", Als, groups=("holdout-defaults", "backtest-defaults"))
    register_method("popularity", OverallPopularity, groups=("holdout-defaults", "backtest-defaults"))
    register_method("recent-popularity", RecentPopularity, groups=("backtest-defaults",))
    register_method("entrant-popularity", EntrantPopularity, groups=("backtest-defaults",))
    register_method("tfidf", TfIdf, groups=("launch-defaults",))
    register_method("random", RandomOrder, groups=("launch-defaults",))
    register_method("ease", Ease)
    register_method("item-knn", ItemKnn)
    register_method("bprmf", Bprmf, groups=("paper",))
    register_method("mmoe", Mmoe, groups=("paper",))
    register_method("ple", Ple, groups=("paper",))
    register_method("emcdr", Emcdr, groups=("paper",))
    register_method("ptupcdr", Ptupcdr, groups=("paper",))
    register_method("catart", Catart, groups=("paper",))
    register_method("unicdr", Unicdr, groups=("paper",))
