"""The public Model."""

import os
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import polars as pl

from driprec.api.request import Quota, build_request, parse_item_filters
from driprec.api.selection import parse_candidates, parse_selection, parse_user_list, read_user_ids
from driprec.campaigns.audience import Experiment, build_audience
from driprec.errors import DataError, ParameterError, log_warning
from driprec.io.files import check_output
from driprec.io.options import ReadOptions, validate_options
from driprec.parallel.connection import create_executor
from driprec.parallel.executor import Executor
from driprec.reporting.result import Result
from driprec.runtime import artifact
from driprec.runtime.hashed_ids import HashedIds
from driprec.runtime.metadata import ModelMetadata
from driprec.runtime.ranking import iter_list_frames
from driprec.runtime.state import ModelState
from driprec.utils.memory import require_memory

if TYPE_CHECKING:
    from driprec.campaigns.planning import CampaignPlan
    from driprec.campaigns.uplift import UpliftModel
    from driprec.reporting.plots import Plot

_UNCHECKED_ROW_COUNT, _ROW_BYTES = 100_000, 96


class Model(Result):
    """A fitted model, from `driprec.fit` or `driprec.load`. It is immutable, so threads may share it.

    A table is a path, a data frame or a list of dicts. The `reading` keywords, such as `user_column`, apply to every
    table of a call.
    """

    def __init__(self, state: ModelState, inputs: tuple[Path, ...] = ()) -> None:
        self.state, self._inputs = state, inputs
        self._readmitted = HashedIds()

    @property
    def info(self) -> ModelMetadata:
        """The training time, data summary, settings and validation figures."""
        return self.state.metadata

    @property
    def domains(self) -> tuple[str, ...]:
        return self.state.catalog.domains

    @property
    def summary(self) -> str:
        info = self.info
        fields = {
            "Trained": f"{info.trained_at} by driprec {info.version}",
            "Method": f"{info.method}, effort {info.effort}, seed {info.seed}",
            "Data": ", ".join(info.sources) or "a database or a table in memory",
            "Last day": f"{info.as_of} (the as-of date)" if info.as_of else "no timestamps",
            "Item text": ", ".join(info.text_columns) + (f" with {info.text_encoder}" if info.text_encoder else "")
            or "none",
            "Attributes": ", ".join(info.user_features) or "none",
            "Stores": f"{info.users:,} users",
            "Forgotten": f"{len(info.forgotten):,} users",
            "Tried": f"after {info.rule}",
            "Audiences": f"probability of adopting in {info.horizon_days} days" if info.horizon_days else "resemblance",
            "Accuracy": info.validation or "not measured",
        }
        return "\n".join(f"{name:<11}{value}" for name, value in fields.items())

    @property
    def plots(self) -> dict[str, Plot]:
        from driprec.campaigns.plots import build_domain_size_plot

        return {"domains": build_domain_size_plot(self.to_frame())}

    def to_frame(self) -> pl.DataFrame:
        """Return each domain's counts, and the basis of its lists: history, content or fallback."""
        counts = {"domain", "users", "items", "interactions", "shared_users", "tried_users"}
        return pl.DataFrame(
            record.model_dump(include=counts)
            | {"basis": "content" if record.has_content else "fallback" if record.is_new else "history"}
            for record in self.info.domains
        )

    def to_dict(self) -> dict[str, Any]:
        info = self.info
        training = {"version", "trained_at", "sources", "method", "effort", "seed", "settings", "choices", "validation"}
        inputs = {"users", "horizon_days", "rule", "text_columns", "text_encoder", "user_features"}
        return {
            "summary": self.summary,
            **info.model_dump(mode="json", include=training | inputs),
            "as_of": info.as_of,
            "forgotten_users": len(info.forgotten),
            "domains": self.to_frame().to_dicts(),
        }

    def recommend(
        self,
        users: Any = None,
        history: Any = None,
        domains: str | Iterable[str] | None = None,
        k: int = 20,
        *,
        everyone: bool = False,
        allow: Any = None,
        deny: Any = None,
        max_per_domain: Quota = None,
        min_per_domain: Quota = None,
        weights: Mapping[str, float] | None = None,
        explain: bool = False,
        as_of: str | date | None = None,
        ray: str | None = None,
        **reading: Unpack[ReadOptions],
    ) -> pl.DataFrame:
        """Return the `k` best items for each user, from the domains that the user has not tried.

        `users` is a list of ids or a table. `history` adds rows to the stored histories; without `users`, the lists
        are for its users, and with `everyone` for the stored users too. With neither, every stored user gets a list.
        `as_of` is the date from which lapses are counted. `ray` is the address of a cluster that does the ranking.
        """
        options, catalog = validate_options(reading), self.state.catalog
        selection = parse_selection(self.state, users, history, everyone, as_of, options)
        filters = parse_item_filters(self.state, selection, allow, deny, options)
        request = build_request(
            catalog, selection, filters, k, domains, max_per_domain, min_per_domain, weights, explain
        )
        if len(selection) * request.k > _UNCHECKED_ROW_COUNT:
            row_count = len(selection) * request.compute_max_list_length(catalog)
            size = row_count * _ROW_BYTES * (2 if explain else 1)
            require_memory(size, f"A table of up to {row_count:,} rows", "Use recommend_batches, which streams it.")
        first, *others = iter_list_frames(self.state, request, self._create_executor(ray))
        return pl.concat([first, *others]) if others else first

    def recommend_batches(
        self,
        users: Any = None,
        history: Any = None,
        domains: str | Iterable[str] | None = None,
        k: int = 20,
        *,
        everyone: bool = False,
        allow: Any = None,
        deny: Any = None,
        max_per_domain: Quota = None,
        min_per_domain: Quota = None,
        weights: Mapping[str, float] | None = None,
        explain: bool = False,
        as_of: str | date | None = None,
        ray: str | None = None,
        **reading: Unpack[ReadOptions],
    ) -> Iterator[pl.DataFrame]:
        """Yield the result of `recommend` in batches of users. Memory does not grow with the number of users."""
        options, catalog = validate_options(reading), self.state.catalog
        selection = parse_selection(self.state, users, history, everyone, as_of, options)
        filters = parse_item_filters(self.state, selection, allow, deny, options)
        request = build_request(
            catalog, selection, filters, k, domains, max_per_domain, min_per_domain, weights, explain
        )
        return iter_list_frames(self.state, request, self._create_executor(ray))

    def audience(
        self,
        domain: str,
        n: int | None = None,
        *,
        users: Any = None,
        exclude: Any = None,
        history: Any = None,
        control: float = 0,
        campaign: str | None = None,
        as_of: str | date | None = None,
        ray: str | None = None,
        **reading: Unpack[ReadOptions],
    ) -> pl.DataFrame:
        """Return the `n` users who lack `domain` and are likeliest to adopt it; with no `n`, all of them in that order.

        `users` and `exclude` apply first. `control` then sets aside that share, by a hash of the user and `campaign`,
        which is the as-of date by default.
        """
        index = self.state.catalog.get_domain_index(domain)
        selection = parse_candidates(self.state, users, history, exclude, as_of, validate_options(reading))
        return build_audience(self.state, selection, index, n, control, campaign, self._create_executor(ray))

    def plan_campaign(
        self,
        budgets: Mapping[str, int],
        values: Mapping[str, float] | None = None,
        *,
        max_messages: int = 1,
        control: float = 0.2,
        campaign: str | None = None,
        users: Any = None,
        exclude: Any = None,
        history: Any = None,
        uplift: UpliftModel | str | os.PathLike[str] | None = None,
        user_features: Any = None,
        explore: float = 0,
        min_effect: float = 0.01,
        base_rate: float | None = None,
        as_of: str | date | None = None,
        ray: str | None = None,
        **reading: Unpack[ReadOptions],
    ) -> CampaignPlan:
        """Allocate users to domains, maximizing the total of `values` times the adoption probability or the `uplift`.

        `budgets` count messages, and a user gets at most `max_messages`. The share `explore` of each budget goes to
        random users. The result states the budget that detects a rise of `min_effect` over the forecast or `base_rate`.
        The other arguments are those of `audience`.
        """
        from driprec.api.campaigns import build_plan_request, build_uplift_scorer
        from driprec.campaigns.planning import plan_campaign

        state, options = self.state, validate_options(reading)
        selection = parse_candidates(state, users, history, exclude, as_of, options)
        experiment = Experiment.create(state, selection.day, control, campaign)
        request = build_plan_request(
            state.catalog, experiment, budgets, values, max_messages, explore, min_effect, base_rate
        )
        score_uplift = build_uplift_scorer(state, selection, request, uplift, user_features, options)
        return plan_campaign(state, selection, request, self._create_executor(ray), score_uplift)

    def forget(self, users: Any, **reading: Unpack[ReadOptions]) -> Model:
        """Return a model without the ids, histories and vectors of `users`, which keeps them out of later fits.

        Shared weights change only at the next fit.
        """
        ids = parse_user_list(self.state, users, None, "users", validate_options(reading))
        is_removed = self.state.users.is_in(ids.implode()).to_numpy()
        return self._replace_state(self.state.forget_users(is_removed, self.info.forgotten.add_ids(ids)))

    def readmit_users(self, users: Any, **reading: Unpack[ReadOptions]) -> Model:
        """Return a model that no longer keeps the forgotten `users` out of later fits."""
        ids = read_user_ids(users, validate_options(reading))
        forgotten = self.info.forgotten.remove_ids(ids)
        if len(ids) and forgotten == self.info.forgotten:
            raise DataError(f"No id in `users`, such as {ids[0]!r}, is a forgotten user.", "users", ids[0])
        model = self._replace_state(self.state.forget_users(np.zeros(len(self.state.users), bool), forgotten))
        model._readmitted |= self.info.forgotten - forgotten
        return model

    def without_users(self) -> Model:
        """Return a model that stores no users, and serves only the histories that are passed to it."""
        return self._replace_state(self.state.select_users(np.arange(0)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file atomically, readable by its owner only.

        The users that were forgotten in the file that it replaces are forgotten in the new file too.
        """
        check_output(Path(path), self._inputs)
        state, previous = self.state, artifact.read_forgotten_users(Path(path))
        if previous and (inherited := previous - self.info.forgotten - self._readmitted):
            is_removed = inherited.match_ids(state.users)
            if is_removed.any():
                log_warning(f"Omitted {is_removed.sum():,} user(s) who were forgotten in {path}.")
            state = state.forget_users(is_removed, self.info.forgotten | inherited)
        artifact.save_state(state, Path(path))

    def _replace_state(self, state: ModelState) -> Model:
        model = copy(self)
        model.state = state
        return model

    def __repr__(self) -> str:
        items = len(self.state.catalog.items)
        return f"Model({self.info.method}, {self.info.users:,} users, {items:,} items, domains={list(self.domains)})"

    def _create_executor(self, ray: str | None) -> Executor:
        if ray is not None and self.state.scorer.backend.device != "cpu":
            raise ParameterError("`ray` runs on the cluster's CPUs. Omit it, or set `device` to cpu.", "device", "cuda")
        return create_executor(ray)


def load(path: str | os.PathLike[str], device: str = "auto") -> Model:
    """Verify a model file and map it into memory. Replace the file by renaming, as `save` does, not in place."""
    return Model(artifact.read_artifact(Path(path)).build_state(device))
