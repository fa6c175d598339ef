"""The console's summary of the live model."""

from collections.abc import Collection, Iterator
from datetime import UTC, date, datetime

from pydantic import BaseModel

from driprec.data.activity import TriedRule
from driprec.runtime.metadata import DomainRecord, ModelMetadata, Validation, Verdict
from driprec.server.planner import MAX_PLAN_BYTES
from driprec.server.reloader import ServingSnapshot
from driprec.server.schema import ModelOutput

_MAX_MODEL_AGE_DAYS, _MAX_DATA_LAG_DAYS = 14, 30
_MAX_NAMED_DOMAINS = 5
_FILE_NAMES = {"model": "model", "allow": "list of allowed items", "deny": "list of denied items"}


class Notice(BaseModel):
    title: str
    detail: str


class DomainOverview(DomainRecord):
    untried_users: int


class Overview(ModelOutput):
    trained_at: str
    age_days: int
    as_of: str | None
    horizon_days: int | None
    sources: list[str]
    tried_rule: str
    users: int
    domains: list[DomainOverview]
    validation: Validation | None
    verdict: Verdict | None
    has_titles: bool
    has_paths: bool
    notices: list[Notice]
    max_upload_bytes: int = MAX_PLAN_BYTES * 5 // 8  # Base64 adds a third


def build_overview(snapshot: ServingSnapshot, refused_roles: Collection[str]) -> Overview:
    state, metadata = snapshot.state, snapshot.state.metadata
    age_days = max(0, (datetime.now(UTC).date() - datetime.fromisoformat(metadata.trained_at).date()).days)
    verdict = metadata.validation.verdict if metadata.validation else None
    untried_counts = (~state.histories.tried).sum(axis=0)
    notices = [*_find_freshness_problems(metadata, age_days, refused_roles), *_find_quality_problems(metadata, verdict)]
    return Overview(
        **metadata.model_dump(include={"trained_at", "horizon_days", "sources", "users", "validation"}),
        model=snapshot.name,
        age_days=age_days,
        as_of=metadata.as_of,
        tried_rule=_describe_rule(metadata.rule),
        domains=[
            DomainOverview(**domain.model_dump(), untried_users=count)
            for domain, count in zip(metadata.domains, untried_counts.tolist(), strict=True)
        ],
        verdict=verdict,
        has_titles=state.titles is not None,
        has_paths=state.paths is not None,
        notices=[Notice(title=title, detail=detail) for title, detail in notices],
    )


def _describe_rule(rule: TriedRule) -> str:
    activity = f"an event of type {' or '.join(rule.events)}" if rule.events else "any activity"
    return f"{activity} in the last {rule.lapse_days} days" if rule.lapse_days else activity


def _format_period(days: int) -> str:
    return f"{days} days" if days < 90 else f"{days // 30} months" if days < 730 else f"{days // 365} years"


def _find_freshness_problems(
    metadata: ModelMetadata, age_days: int, refused_roles: Collection[str]
) -> Iterator[tuple[str, str]]:
    for role in sorted(refused_roles):
        yield f"A new {_FILE_NAMES[role]} was refused", "The previous one is still in use. The server's log says why."
    if age_days > _MAX_MODEL_AGE_DAYS:
        yield f"The model is {_format_period(age_days)} old", "It knows nothing newer. Ask for a new one."
    if metadata.as_of:
        lag_days = (datetime.fromisoformat(metadata.trained_at).date() - date.fromisoformat(metadata.as_of)).days
        if lag_days > _MAX_DATA_LAG_DAYS:
            yield (
                f"The data ends {_format_period(lag_days)} before the model was trained",
                "A campaign may invite users to a domain that they have tried since. Check that the export is current.",
            )
    if names := [domain.domain for domain in metadata.domains if domain.is_stalled]:
        yield (
            f"The data stops early for {_join_names(names)}",
            "Users who started there later look as if they had not. Check that the export is complete.",
        )


def _find_quality_problems(metadata: ModelMetadata, verdict: Verdict | None) -> Iterator[tuple[str, str]]:
    if verdict is None:
        yield "The model's accuracy is unknown", "Too few users are in two or more domains to test it."
    elif verdict != "better":
        yield (
            f"The suggestions are {'worse' if verdict == 'worse' else 'not clearly better'} than a most-popular list",
            "More data, above all on users who are in several domains, usually helps.",
        )
    if names := [domain.domain for domain in metadata.domains if domain.is_new]:
        yield (
            f"Little is known about {_join_names(names)}",
            "Too few of its users are also in another domain, so suggestions and invitations there are rough guesses.",
        )
    if metadata.horizon_days is None:
        cause = "The data has no dates" if metadata.as_of is None else "The data has too few recent adoptions"
        yield "There is no forecast", f"{cause}. Campaigns still rank users, but cannot say how many will adopt."
    if not metadata.users:
        yield "The model stores no users", "You can try out a history, but not browse users or plan a campaign."


def _join_names(names: list[str]) -> str:
    other_count = len(names) - _MAX_NAMED_DOMAINS
    return ", ".join(names[:_MAX_NAMED_DOMAINS]) + f" and {other_count} more" * (other_count > 0)
