// One user: their history, their untried domains, and a list under rules that can be tried.
import { useRef, useState } from "preact/hooks";
import { TYPING_DELAY_MS, useRequest } from "./api.js";
import {
  Bar, Card, EmptyState, getPageRange, Glossary, html, ignoreRepeatedClicks, Input, Notices, Page, Pager,
  ParameterSelect, Response, Table, Tag,
} from "./components.js";
import { formatDate, formatPercent, formatQuantity, getItemName } from "./format.js";
import { buildUrl, getInteger, updateParameters } from "./router.js";

const BROWSER_PARAMETERS = ["search", "item", "tried", "untried", "order", "page"];
const RULE_PARAMETERS = ["k", "max", "min", "boost", "hide"];
const HISTORY_PAGE_SIZE = 10;
const MATCH_PAGE_SIZE = 5;
const MAX_ADDED_ITEMS = 100;
const SHOWN_DOMAINS = 5;
const BOOST_FACTOR = 3;
const SCORE_MEANING = "how likely they are to pick this very item, if they try something new. " +
  "With many items to choose from, small figures are normal.";

// In a URL, an item is "domain:item", with the domain percent-encoded because it may contain a colon.
const encodeItem = ({ domain, item }) => `${domain.replaceAll("%", "%25").replaceAll(":", "%3A")}:${item}`;

function decodeItem(text) {
  const [domain, ...parts] = text.split(":");
  return { domain: domain.replaceAll("%3A", ":").replaceAll("%25", "%"), item: parts.join(":") };
}

function ItemRow({ item, children }) {
  return html`
    <li>
      <span><bdi class="title">${getItemName(item)}</bdi> <${Tag}>${item.domain}<//></span>
      ${children}
    </li>`;
}

function History({ request, range }) {
  function renderHistory({ items, is_known: isKnown }) {
    if (!items.length) return html`<p class="note">${isKnown ? "No items to show." : "None: this id is unknown."}</p>`;
    return html`
      <ul class="items">
        ${items.map((item) => html`
          <${ItemRow} item=${item}>${item.date && html`<span class="note">${formatDate(item.date)}</span>`}<//>`)}
      </ul>`;
  }
  return html`
    <${Card} title="History" note=${request.data?.count > 0 && formatQuantity(request.data.count, "item")}>
      <${Response} request=${request} render=${renderHistory} />
      <${Pager} count=${request.data?.count} range=${range} name="history" />
    <//>`;
}

function ItemMatches({ text, added, parameters }) {
  const range = getPageRange(parameters, MATCH_PAGE_SIZE, "matches");
  const request = useRequest("explorer/items", { text, ...range }, { delayMs: TYPING_DELAY_MS });
  function renderMatch(item) {
    const isAdded = added.includes(encodeItem(item));
    const isDisabled = isAdded || added.length >= MAX_ADDED_ITEMS;
    const label = isAdded ? "Added" : "Add";
    const addItem = () => isDisabled || updateParameters({ add: [...added, encodeItem(item)], domain: null });
    return html`
      <${ItemRow} item=${item}>
        <button type="button" class="small" aria-disabled=${isDisabled} onClick=${ignoreRepeatedClicks(addItem)}
          aria-label="${label} ${getItemName(item)}, ${item.domain}">${label}</button>
      <//>`;
  }
  const renderMatches = ({ items }) => items.length
    ? html`<ul class="items" aria-label="Matching items">${items.map(renderMatch)}</ul>`
    : html`<p class="note">No item matches.</p>`;
  return html`
    <${Response} request=${request} render=${renderMatches} />
    <${Pager} count=${request.data?.count} range=${range} name="matches" />`;
}

function AddedItems({ added }) {
  const request = useRequest("explorer/history", { history: added.map(decodeItem), limit: MAX_ADDED_ITEMS });
  const titles = useRef(new Map()).current;
  for (const item of request.data?.items ?? []) titles.set(encodeItem(item), item.title);
  function renderItem(key) {
    const item = { ...decodeItem(key), title: titles.get(key) };
    const removeItem = () => updateParameters({ add: added.filter((other) => other !== key) });
    return html`
      <${ItemRow} item=${item}>
        <button type="button" class="small" aria-label="Remove ${getItemName(item)}, ${item.domain}"
          onClick=${ignoreRepeatedClicks(removeItem)}>Remove</button>
      <//>`;
  }
  return html`<h3>Added by you</h3><ul class="items added" aria-label="Added by you">${added.map(renderItem)}</ul>`;
}

function WhatIf({ overview, parameters, added }) {
  const text = parameters.get("find") ?? "";
  return html`
    <${Card} title=${parameters.get("id") ? "What if they had also tried…" : "Make up a history"}
      note="Add items to see how the suggestions change. Nothing is saved.">
      <${Input} label="Search items" type="search" maxlength="200"
        placeholder=${overview.has_titles ? "Title, id or domain" : "Item id or domain"}
        value=${text} onValue=${(find) => updateParameters({ find, matches: null }, { replace: true })} />
      ${text.trim() && html`<${ItemMatches} text=${text} added=${added} parameters=${parameters} />`}
      ${added.length > 0 && html`<${AddedItems} added=${added} />`}
    <//>`;
}

function Preferences({ domains, basis, horizon_days: days }) {
  const [isExpanded, setIsExpanded] = useState(false);
  const untried = domains.filter((row) => !row.tried).sort((a, b) => b.preference - a.preference);
  const tried = domains.filter((row) => row.tried).map((row) => row.domain);
  if (!untried.length) return html`<p>They have tried every domain.</p>`;
  const hasForecast = untried.some((row) => row.adoption_probability !== null);
  const chanceLabel = `Chance within ${days} days`;
  const columns = [
    { label: "Domain", render: (row) => html`<bdi>${row.domain}</bdi>` },
    {
      label: "Share of interest",
      isText: true,
      render: (row) => html`<${Bar} share=${row.preference ?? 0}>${formatPercent(row.preference)}<//>`,
    },
    hasForecast && { label: chanceLabel, render: (row) => formatPercent(row.adoption_probability) },
  ];
  const terms = {
    "Share of interest": basis === "fallback"
      ? "how popular each domain is with everyone, as nothing is known about this user's taste."
      : "if they try something new, where it is likely to be. It adds up to 100%, and shapes the suggestions.",
    [chanceLabel]: hasForecast && "that they start there with no message. Campaigns use it. It is a separate " +
      "forecast that also counts how active they are and how many users each domain gains, so its order can differ.",
  };
  return html`
    <${Table} columns=${columns} rows=${isExpanded ? untried : untried.slice(0, SHOWN_DOMAINS)} />
    ${untried.length > SHOWN_DOMAINS && html`
      <div class="actions">
        <button type="button" class="small" onClick=${() => setIsExpanded(!isExpanded)}>
          ${isExpanded ? "Show fewer" : `Show all ${untried.length}`}
        </button>
      </div>`}
    ${tried.length > 0 && html`
      <p class="tags"><span class="note">Already tried:</span>${tried.map((name) => html`<${Tag}>${name}<//>`)}</p>`}
    <${Glossary} terms=${terms} />`;
}

function describeReasons(row) {
  const reasons = [1, 2, 3]
    .map((number) => ({ title: row[`reason_${number}_title`], item: row[`reason_${number}_item`] }))
    .filter(({ item }) => item != null);
  const renderReason = (reason, index) => html`${index > 0 && " · "}<bdi>${getItemName(reason)}</bdi>`;
  if (reasons.length) return html`Because of ${reasons.map(renderReason)}`;
  if (row.basis === "fallback") return `Popular in ${row.domain}`;
  if (row.basis === "content") return "Chosen by the item's description or the user's profile";
  return "A general pick: no single item in their history stands behind it";
}

function Rules({ parameters, untried }) {
  const hiddenCount = parameters.getAll("hide").length;
  const hasRules = RULE_PARAMETERS.some((name) => parameters.has(name));
  const [isInitiallyOpen] = useState(hasRules);
  const renderSelect = (label, name, options) =>
    html`<${ParameterSelect} label=${label} name=${name} parameters=${parameters} options=${options} resets=${{}} />`;
  const resetRules = () => updateParameters(Object.fromEntries(RULE_PARAMETERS.map((name) => [name, null])));
  return html`
    <details open=${isInitiallyOpen}>
      <summary>
        Try rules${hasRules && " (in use)"}${hiddenCount > 0 && `, ${formatQuantity(hiddenCount, "item")} hidden`}
      </summary>
      <div class="fields">
        ${renderSelect("List length", "k", [5, ["", 10], 20, 50])}
        ${renderSelect("At most, per domain", "max", [["", "No limit"], 1, 2, 3, 5, 10])}
        ${renderSelect("At least, per domain", "min", [["", "No minimum"], 1, 2, 3, 5])}
        ${renderSelect(`Favour (${BOOST_FACTOR}× weight)`, "boost", [["", "No domain"], ...untried])}
      </div>
      <div class="actions">
        <button type="button" class="small" aria-disabled=${!hasRules} onClick=${resetRules}>Reset rules</button>
        <span class="note">Rules here change only this preview.</span>
      </div>
    </details>`;
}

function Suggestions({ query, parameters, untried, isUntriedPending }) {
  const [domain, boost, hidden] = [parameters.get("domain"), parameters.get("boost"), parameters.getAll("hide")];
  const minimum = getInteger(parameters, "min");
  const request = useRequest(minimum && isUntriedPending ? null : "v1/recommend", {
    ...query,
    explain: true,
    domains: domain ? [domain] : null,
    k: getInteger(parameters, "k", 10),
    max_per_domain: getInteger(parameters, "max"),
    // The server sums a single number over all domains, including those that the user has tried.
    min_per_domain: minimum && Object.fromEntries(untried.map((name) => [name, minimum])),
    weights: boost ? { [boost]: BOOST_FACTOR } : null,
    deny: hidden.map(decodeItem),
  });
  const renderRow = (row) => html`
    <li>
      <span class="rank">${row.rank}</span>
      <div>
        <bdi class="title">${getItemName(row)}</bdi> <${Tag}>${row.domain}<//>
        <p class="note reason">${describeReasons(row)}</p>
      </div>
      <span class="score">${formatPercent(row.score)} <span class="note">pick chance</span></span>
      <button type="button" class="small" aria-label="Hide ${getItemName(row)}, ${row.domain}"
        onClick=${ignoreRepeatedClicks(() => updateParameters({ hide: [...hidden, encodeItem(row)] }))}>Hide</button>
    </li>`;
  const renderList = ({ items }) => items.length
    ? html`
      <ol class="suggestions">${items.map(renderRow)}</ol>
      <${Glossary} terms=${{ "Pick chance": SCORE_MEANING }} />`
    : html`<${EmptyState} title="Nothing to offer">They have tried these domains, or the rules leave no item.<//>`;
  return html`
    <${Card} title="What to offer">
      <div class="fields">
        <${ParameterSelect} label="Suggest from" name="domain" parameters=${parameters} resets=${{}}
          options=${[["", "All untried domains"], ...untried]} />
      </div>
      <${Rules} parameters=${parameters} untried=${untried} />
      <${Response} request=${request} render=${renderList} />
    <//>`;
}

export function UserView({ overview, parameters }) {
  const id = parameters.get("id") || null;
  const added = [...new Set(parameters.getAll("add"))];
  const query = { user: id, history: added.map(decodeItem) };
  const historyRange = getPageRange(parameters, HISTORY_PAGE_SIZE, "history");
  const history = useRequest("explorer/history", { user: id, history: [], ...historyRange });
  const preferences = useRequest("v1/preferences", query);
  const untried = (preferences.data ?? overview).domains.filter((row) => !row.tried).map((row) => row.domain);
  const backUrl = buildUrl("users", Object.fromEntries(BROWSER_PARAMETERS.map((name) => [name, parameters.get(name)])));
  const unknownNotice = id && history.data?.is_known === false && {
    title: "Unknown user",
    detail: "The model has no user with this id, so it treats them as new. An id must match exactly.",
  };
  const addedNotice = id && added.length > 0 && {
    title: "These are not their real suggestions",
    detail: `They count ${formatQuantity(added.length, "item")} that you added.`,
  };
  return html`
    <${Page} title=${id ? `User ${id}` : "A made-up user"} back=${{ url: backUrl, label: "All users" }}>
      <${Notices} notices=${[unknownNotice]} />
      <div class="columns sidebar">
        <div class="stack">
          ${id && html`<${History} request=${history} range=${historyRange} />`}
          <${WhatIf} overview=${overview} parameters=${parameters} added=${added} />
        </div>
        <div class="stack">
          <${Notices} notices=${[addedNotice]} />
          <${Card} title="Which domain next?">
            <${Response} request=${preferences} render=${(data) => html`<${Preferences} ...${data} />`} />
          <//>
          <${Suggestions} query=${query} parameters=${parameters} untried=${untried}
            isUntriedPending=${!preferences.data && !preferences.error} />
        </div>
      </div>
    <//>`;
}
