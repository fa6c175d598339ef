"""The result tables, as text cells for HTML, Markdown, LaTeX and the terminal."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl

from driprec.evaluation.audiences import summarize_audiences
from driprec.evaluation.comparison import EvaluationResults
from driprec.evaluation.scoring import ALL_DOMAINS, NEW_ITEMS, TESTED_METRICS
from driprec.utils.text import escape_controls

_MARK_LEGEND = {
    "±": "± is the standard deviation over seeds.",
    "*": "* marks p < 0.05 in a paired t-test over seeds.",
    "†": "† marks a difference whose 95% interval, by a paired bootstrap over users, excludes zero.",
}
_ACCURACY_HEADER = ("R@20", "R@50", "N@20", "N@50")
_DIAGNOSTIC_COLUMNS = {
    "kld@20": ("KLD@20", ".3f"),
    "kld@50": ("KLD@50", ".3f"),
    "coverage@20": ("Coverage@20", ".1%"),
    "fit_seconds": ("Fit (s)", ".1f"),
    "rank_seconds": ("Ranking (s)", ".2f"),
}
_LATEX_ESCAPES = str.maketrans(
    {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "*": "{*}"}
    | {"±": r"$\pm$", "†": r"$\dagger$"}
    | {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"${character}$" for character in "<>|"}
)


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    is_single_domain: bool = False

    def format_markdown(self) -> str:
        def escape_text(text: str) -> str:
            return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", escape_controls(text))

        header, *rows = ("| " + " | ".join(map(escape_text, row)) + " |" for row in (self.header, *self.rows))
        alignment = "|---|" + "--:|" * (len(self.header) - 1)
        return "\n".join([f"### {escape_text(self.title)}", "", header, alignment, *rows, ""])

    def format_latex(self) -> str:
        """The output needs the booktabs package."""

        def escape_text(text: str) -> str:
            return escape_controls(text).translate(_LATEX_ESCAPES)

        header, *rows = (" & ".join(map(escape_text, row)) + r" \\" for row in (self.header, *self.rows))
        caption, alignment = rf"\caption{{{escape_text(self.title)}}}", "l" + "r" * (len(self.header) - 1)
        body = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        return "\n".join([r"\begin{table}", caption, *body, r"\end{tabular}", r"\end{table}", ""])


def build_tables(results: EvaluationResults) -> list[Table]:
    """The first table has the accuracy over all untried domains. Other tables are omitted if empty."""
    tables = [
        _build_date_table(results),
        _build_accuracy_table(results, NEW_ITEMS),
        _build_ablation_table(results),
        _build_diagnostic_table(results),
        build_audience_table(results.audiences),
        *(_build_accuracy_table(results, task) for task in results.tasks[1:] if results.users.scope is None),
    ]
    return [_build_accuracy_table(results, ALL_DOMAINS), *(table for table in tables if table.rows)]


def describe_marks(tables: Iterable[Table]) -> list[str]:
    """Explain the marks that occur in `tables`."""
    text = "".join(cell for table in tables for row in table.rows for cell in row[1:])
    return [explanation for mark, explanation in _MARK_LEGEND.items() if mark in text]


def _format_mean(values: np.ndarray, format_spec: str = ".4f") -> str:
    if not len(values):
        return ""
    return f"{values.mean():{format_spec}}" + (f" ± {values.std(ddof=1):{format_spec}}" if len(values) > 1 else "")


def _format_accuracy(results: EvaluationResults, name: str, task: str = ALL_DOMAINS) -> list[str]:
    return [name, *(_format_mean(results.get_values(name, metric, task)) for metric in TESTED_METRICS)]


def _build_accuracy_table(results: EvaluationResults, task: str) -> Table:
    def format_gain(name: str, references: list[str], metric: str) -> str:
        best = max(references, key=lambda reference: results.get_values(reference, metric, task).mean())
        return str(results.compare_methods(name, best, metric, task))

    groups = (results.main_methods, results.baselines)
    names, baselines = ([name for name in group if len(results.get_values(name, task=task))] for group in groups)
    paper_methods = [name for name, entry in results.registrations.items() if "paper" in entry.groups]
    paper_baselines = [name for name in baselines if name in paper_methods]
    compared = [name for name in results.registrations if name in names and name not in baselines]
    comparisons = [(name, "the best baseline", baselines) for name in compared]
    if paper_baselines != baselines:
        label = "the paper's best baseline"
        comparisons += [(name, label, paper_baselines) for name in compared if name in paper_methods]
    rows = [_format_accuracy(results, name, task) for name in names] + [
        [f"{name} over {label}", *(format_gain(name, references, metric) for metric in TESTED_METRICS)]
        for name, label, references in comparisons
        if references
    ]
    n_users, n_dates = results.get_user_scores(names[0], task=task).shape[1] if names else 0, len(results.users.dates)
    main_title = "All untried domains" if results.users.scope is None else f"Launch of {results.users.scope}"
    title = {ALL_DOMAINS: main_title, NEW_ITEMS: "Only items with no rows at the date"}.get(task, f"Only {task}")
    title += f" ({n_users:,} users, summed over {n_dates} dates)" if n_dates > 1 else f" ({n_users:,} users)"
    return Table(title, ["Method", *_ACCURACY_HEADER], rows, task not in (ALL_DOMAINS, NEW_ITEMS))


def _build_date_table(results: EvaluationResults) -> Table:
    users, names, rows = results.users, results.main_methods, []
    for index, date in enumerate(users.dates if len(users.dates) > 1 else ()):
        is_at_date = users.date_indices == index
        means = (f"{results.get_user_scores(name)[:, is_at_date].mean():.4f}" for name in names)
        rows.append([str(date), f"{is_at_date.sum():,}", *means])
    return Table("N@20 at each date", ["Date", "Users", *names], rows)


def _build_ablation_table(results: EvaluationResults) -> Table:
    rows = []
    for name, reference in results.ablations.items():
        change = f"{results.compare_methods(name, reference)} from {reference}" if reference in results.methods else ""
        rows.append([*_format_accuracy(results, name), change])
    return Table("Ablations", ["Design", *_ACCURACY_HEADER, "Change in N@20"], rows)


def _build_diagnostic_table(results: EvaluationResults) -> Table:
    columns = _DIAGNOSTIC_COLUMNS.items()
    rows = [
        [name, *(_format_mean(results.get_values(name, metric), format_spec) for metric, (_, format_spec) in columns)]
        for name in results.methods
    ]
    return Table("Domain shares, coverage and time", ["Method", *(label for _, (label, _) in columns)], rows)


def build_audience_table(audiences: pl.DataFrame) -> Table:
    header = ["Ranked by", "AUC", "Lift in the top 5%", "Predicted adopters", "Actual adopters"]
    if audiences.is_empty():
        return Table("Audiences", header, [])
    rows = [
        [ranking, f"{auc:.3f}", f"{lift:.1f}", "" if predicted is None else f"{predicted:,.0f}", f"{actual:,.0f}"]
        for ranking, auc, lift, predicted, actual in summarize_audiences(audiences).rows()
    ]
    if not audiences["days"].count():
        return Table("Audience: the domain's users among all others", header[:3], [row[:3] for row in rows])
    days = " or ".join(f"{count:,}" for count in audiences["days"].unique().sort())
    return Table(f"Audiences over {days} days (domains weighted by their adopters)", header, rows)


def build_domain_summary(results: EvaluationResults) -> Table:
    names, tasks = results.main_methods, results.tasks[1:]
    rows = [[task, *(f"{results.get_values(name, task=task).mean():.4f}" for name in names)] for task in tasks]
    return Table("N@20 in one domain", ["Domain", *names], rows, is_single_domain=True)
