"""The plots of the evaluation report and of a sweep."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import polars as pl
from matplotlib.axes import Axes

from driprec.evaluation.audiences import GAINS_FRACTIONS
from driprec.evaluation.comparison import EvaluationResults
from driprec.evaluation.scoring import get_task_name
from driprec.evaluation.statistics import compute_mean_interval
from driprec.reporting.plots import COLORS, MUTED_COLOR, Plot, format_label, get_series_style

_MAX_DOMAINS = 30


def iter_plots(results: EvaluationResults) -> Iterator[Plot]:
    def build_plot(
        title: str, caption: str, draw: Callable[[EvaluationResults, Axes], None], height: float = 3.8
    ) -> Plot:
        return Plot(title, caption, [partial(draw, results)], height)

    if not results.methods:
        return
    caption = "Lines are 95% intervals over users. A paired difference can be significant where they overlap."
    yield build_plot("Methods", caption, _draw_methods, 1 + 0.28 * len(results.methods))
    n_domains = len(results.tasks) - 1
    height = 1.5 + 0.32 * max(min(n_domains, _MAX_DOMAINS), len(results.main_methods) * 0.7)
    limit = f" Only the {_MAX_DOMAINS} largest domains are drawn." * (n_domains > _MAX_DOMAINS)
    if results.users.scope is None:
        yield build_plot("By domain", f"Lists restricted to one domain.{limit}", _draw_domain_accuracy, height)
        caption = f"Each domain's mean share of what users chose (bars) and of the top 20 (markers).{limit}"
        yield build_plot("True and recommended domain shares", caption, _draw_domain_shares, height)
    yield build_plot("By history size", "Users in groups of about equal size.", _draw_history_sizes)
    if any(results.get_runs(name)[0].curve for name in results.main_methods):
        yield build_plot("Learning curves", "The first seed, on validation users.", _draw_curves)
    yield build_plot("Accuracy against fit time", "Shared encoders count for each method.", _draw_fit_times)
    if len(results.audiences):
        yield build_plot("Gains", "Over all eligible users, domains pooled.", _draw_gains)
        if results.audiences["predicted"].count():
            yield build_plot("Predicted and actual adopters", "One marker per domain and date.", _draw_adopter_counts)


def _draw_methods(results: EvaluationResults, axes: Axes) -> None:
    scores = [results.get_user_scores(name).mean(axis=0) for name in results.methods]
    colors = [COLORS[0] if name == results.main_methods[0] else MUTED_COLOR for name in results.methods]
    axes.barh(results.methods, [values.mean() for values in scores], color=colors)
    lows, highs = np.clip([compute_mean_interval(values, results.users.user_indices) for values in scores], 0, 1).T
    axes.hlines(range(len(scores)), lows, highs, "black")
    axes.set(
        xlabel="NDCG@20" if results.users.scope else "NDCG@20, all untried domains", ylim=(len(scores) - 0.4, -0.6)
    )


def _select_domains(results: EvaluationResults) -> list[int]:
    user_counts = (results.users.label_counts > 0).sum(axis=0)
    return [index for index in np.argsort(-user_counts, kind="stable")[:_MAX_DOMAINS] if user_counts[index]]


def _draw_by_domain(results: EvaluationResults, axes: Axes, get_value: Callable[[str, str], float], label: str) -> None:
    domains, names = [results.users.domains[index] for index in _select_domains(results)], results.main_methods
    for index, name in enumerate(names):
        positions = np.arange(len(domains)) + ((index + 0.5) / len(names) - 0.5) * 0.6
        values = [get_value(name, domain) for domain in domains]
        axes.plot(values, positions, linestyle="", label=name, **get_series_style(index))
    axes.set_yticks(range(len(domains)), [format_label(domain) for domain in domains])
    axes.hlines(np.arange(len(domains)) + 0.5, 0, 1, "#e3e3e3", transform=axes.get_yaxis_transform())
    axes.set(xlabel=label, xlim=(0, None), ylim=(len(domains) - 0.5, -0.5))


def _draw_domain_accuracy(results: EvaluationResults, axes: Axes) -> None:
    _draw_by_domain(
        results, axes, lambda name, domain: results.get_values(name, task=get_task_name(domain)).mean(), "NDCG@20"
    )


def _draw_domain_shares(results: EvaluationResults, axes: Axes) -> None:
    def get_share(name: str, domain: str) -> float:
        return float(np.mean([run.domain_shares[domain] for run in results.get_runs(name)]))

    counts, domains = results.users.label_counts, _select_domains(results)
    true_shares = (counts / counts.sum(axis=1, keepdims=True)).mean(axis=0)
    axes.barh(range(len(domains)), true_shares[domains], color="#dde4ea", label="true")
    _draw_by_domain(results, axes, get_share, "Share")


def _draw_history_sizes(results: EvaluationResults, axes: Axes) -> None:
    sizes = results.users.history_sizes
    edges = np.unique(np.quantile(sizes, [0.2, 0.4, 0.6, 0.8, 1], method="lower"))
    groups = [np.searchsorted(edges, sizes) == group for group in range(len(edges))]
    labels = ["–".join(map(str, np.unique([sizes[group].min(), sizes[group].max()]))) for group in groups]
    for index, name in enumerate(results.main_methods):
        scores = results.get_user_scores(name)
        axes.plot(labels, [scores[:, group].mean() for group in groups], label=name, **get_series_style(index))
    axes.set(xlabel="Items in the user's history", ylabel="NDCG@20", ylim=(0, None))


def _draw_curves(results: EvaluationResults, axes: Axes) -> None:
    for index, name in enumerate(results.main_methods):
        if curve := results.get_runs(name)[0].curve:
            epochs, values = np.array(curve).T
            axes.plot(epochs / max(1, epochs[-1]), values, label=name, **get_series_style(index))
    axes.set(xlabel="Fraction of the method's epochs", ylabel="Recall@20", ylim=(0, None))


def _draw_fit_times(results: EvaluationResults, axes: Axes) -> None:
    for index, name in enumerate(results.main_methods):
        if len(seconds := results.get_values(name, "fit_seconds")):
            accuracy = results.get_values(name).mean()
            axes.plot(seconds.mean(), accuracy, linestyle="", label=name, **get_series_style(index))
    axes.set_xscale("symlog", linthresh=1)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="Seconds to fit", ylabel="NDCG@20", ylim=(0, axes.get_ylim()[1] * 1.05))


def _draw_gains(results: EvaluationResults, axes: Axes) -> None:
    for index, ((name,), rows) in enumerate(results.audiences.group_by("ranking", maintain_order=True)):
        gains = np.average(rows["gains"].to_list(), axis=0, weights=rows["adopters"])
        axes.plot(GAINS_FRACTIONS, gains, label=name, **get_series_style(index))
    axes.plot([0, 1], [0, 1], ":", color="grey", label="at random")
    axes.set(xlabel="Share of eligible users invited", ylabel="Share of adopters reached")


def _draw_adopter_counts(results: EvaluationResults, axes: Axes) -> None:
    forecasts = results.audiences.filter(pl.col("predicted").is_not_null())
    for index, ((name,), rows) in enumerate(forecasts.group_by("ranking", maintain_order=True)):
        axes.plot(rows["adopters"], rows["predicted"], linestyle="", label=name, **get_series_style(index))
    axes.axline((0, 0), slope=1, linestyle=":", color="grey", label="exact")
    axes.set(xlabel="Actual adopters", ylabel="Predicted adopters")


def build_sweep_plot(sweeps: Mapping[str, Sequence[tuple[object, float]]]) -> Plot:
    """The paper's Figure 4: validation recall for each value of each setting."""

    def draw_panel(setting: str, axes: Axes) -> None:
        values, scores = zip(*sweeps[setting], strict=True)
        axes.plot(list(map(str, values)), scores, **get_series_style(0))
        axes.set(xlabel=setting, ylabel="Validation recall@20")
        axes.set_ylim(0, 1.15 * max(score for points in sweeps.values() for _, score in points) or 1)
        axes.label_outer()

    return Plot("Sweep", "", [partial(draw_panel, setting) for setting in sweeps], height=2.8)
