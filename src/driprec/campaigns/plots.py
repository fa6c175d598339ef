"""Plots of domains, adoption paths, plans, measurements and uplift."""

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import PercentFormatter

from driprec.reporting.plots import COLORS, MUTED_COLOR, Plot, format_label

_MAX_DOMAINS = 30
_MIN_LABELED_CELL_INCHES = 0.5
_FINDING_COLORS = {"raised": COLORS[2], "lowered": COLORS[3], None: COLORS[7]}


def build_domain_size_plot(domains: pl.DataFrame) -> Plot:
    largest = domains.sort("users", descending=True, maintain_order=True)[:_MAX_DOMAINS]

    def draw_bars(axes: Axes) -> None:
        axes.barh(range(len(largest)), largest["users"], color=MUTED_COLOR, label="all users")
        axes.barh(range(len(largest)), largest["shared_users"], color=COLORS[0], label="also in another")
        axes.set_yticks(range(len(largest)), map(format_label, largest["domain"]))
        axes.set(xlabel="Users", ylim=(len(largest) - 0.4, -0.6))

    caption = "The model learns from the users who are in two or more domains."
    return Plot("Users of the largest domains", caption, [draw_bars], height=1.2 + 0.28 * len(largest))


def build_overlap_plot(pairs: pl.DataFrame) -> Plot:
    return build_heat_map(pairs, "overlap", "Share of one domain's users who have another")


def build_heat_map(paths: pl.DataFrame, column: str, title: str) -> Plot:
    sizes = paths.group_by("source").agg(pl.max("users")).sort("users", "source", descending=[True, False])
    names = sorted(sizes["source"][:_MAX_DOMAINS])
    cells = {(source, target): value for source, target, value in paths.select("source", "target", column).iter_rows()}
    values = np.array([[cells.get((source, target)) for target in names] for source in names], float)
    maximum = np.nanmax(values, initial=1e-3)

    def draw_cells(axes: Axes) -> None:
        cell_inches = axes.figure.bbox.width / axes.figure.dpi * 0.75 / len(names)
        mesh = axes.pcolormesh(values, cmap="Blues", vmin=0, vmax=maximum, edgecolors="white", linewidth=0.5)
        ticks, labels = np.arange(len(names)) + 0.5, [format_label(name, 16) for name in names]
        font_size = np.clip(cell_inches * 55, 5, 10)
        is_crowded = max(map(len, labels)) * font_size / 110 > cell_inches
        axes.set_xticks(ticks, labels, rotation=90 * is_crowded, fontsize=font_size)
        axes.set_yticks(ticks, labels, fontsize=font_size)
        axes.set(xlabel="To", ylabel="From", ylim=(len(names), 0))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        if cell_inches < _MIN_LABELED_CELL_INCHES:
            axes.figure.colorbar(mesh, ax=axes, location="top", format=PercentFormatter(1), aspect=40)
            return
        for row, index in np.argwhere(np.isfinite(values)):
            color = "white" if values[row, index] > 0.6 * maximum else "black"
            axes.text(index + 0.5, row + 0.5, f"{values[row, index]:.1%}", ha="center", va="center", color=color)

    caption = f"The {len(names)} largest domains." if len(sizes) > len(names) else ""
    return Plot(title, caption, [draw_cells], height=min(8, 1.6 + 0.45 * len(names)))


def build_cumulative_plot(cumulative: pl.DataFrame) -> Plot:
    def draw_curves(axes: Axes) -> None:
        for group, color in (("treatment", COLORS[0]), ("control", COLORS[1])):
            rates, marker = cumulative[f"{group}_rate"], "o" if len(cumulative) < 15 else ""
            axes.plot(cumulative["date"], rates, drawstyle="steps-post", marker=marker, color=color, label=group)
        axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=7))
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set(ylabel="Adopted so far", ylim=(0, None))

    caption = "The gap between the curves is the campaign's effect, plus chance."
    return Plot("Cumulative adoption", caption, [draw_curves], height=3.2)


def build_effect_plot(rows: pl.DataFrame) -> Plot:
    def draw_intervals(axes: Axes) -> None:
        effects, lows, highs = 100 * rows.select("effect", "effect_low", "effect_high").to_numpy().T
        colors = [_FINDING_COLORS[finding] for finding in rows["finding"]]
        axes.axvline(0, color=MUTED_COLOR)
        axes.hlines(range(len(rows)), lows, highs, colors, linewidth=2)
        axes.scatter(effects, range(len(rows)), c=colors, zorder=3)
        axes.set_yticks(range(len(rows)), map(format_label, rows["scope"]))
        axes.set(xlabel="Treated minus control, in points", ylim=(len(rows) - 0.4, -0.6))

    caption = "An interval that crosses zero is compatible with no effect."
    return Plot("Effect on the adoption rate", caption, [draw_intervals], height=0.9 + 0.28 * len(rows))


def build_detectable_effect_plot(domains: pl.DataFrame, min_effect: float) -> Plot:
    def draw_bars(axes: Axes) -> None:
        axes.barh(
            range(len(domains)), 100 * domains["detectable_effect"].to_numpy(), color=COLORS[0], label="detectable"
        )
        axes.axvline(100 * min_effect, color=COLORS[1], linestyle=":", label="minimum effect")
        axes.set_yticks(range(len(domains)), map(format_label, domains["domain"]))
        axes.set(xlabel="Rise in the adoption rate, in points", ylim=(len(domains) - 0.4, -0.6))

    caption = "The smallest rise that each domain's groups detect at 80% power."
    return Plot("Detectable effect", caption, [draw_bars], height=1.2 + 0.28 * len(domains))


def build_qini_plot(qini: pl.DataFrame) -> Plot:
    def draw_curve(axes: Axes) -> None:
        axes.fill_between(qini["share"], qini["low"], qini["high"], color=COLORS[0], alpha=0.15, linewidth=0)
        axes.plot(qini["share"], qini["extra"], color=COLORS[0], label="by uplift")
        axes.plot(qini["share"], qini["random"], ":", color=COLORS[7], label="at random")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set(xlabel="Share of users invited", ylabel="Extra adopters")

    caption = (
        "Each user is ranked by a model that did not see them. The band is a 95% interval of the gain over random."
    )
    return Plot("Qini curve", caption, [draw_curve], height=3.4)
