import { useRequest } from "./api.js";
import {
  Card, EmptyState, Figures, getPageRange, Glossary, html, Notices, Page, Pager, ParameterSelect, Response, Table,
} from "./components.js";
import {
  formatCount, formatPercent, formatPrecisePercent, formatQuantity, formatRatio, getItemName,
} from "./format.js";
import { buildUpdatedUrl, buildUrl } from "./router.js";
import { UserList } from "./users.js";

const PAGE_SIZE = 10;
const MAX_MAP_DOMAINS = 30;
const MAX_LABELED_DOMAINS = 14;
const LEVEL_COUNT = 6;
const MIN_RELIABLE_USERS = 30;
const CAVEAT = "This is what users did on their own. Only a campaign with a control group shows what a message adds.";

// A log with no dates has overlaps in place of adoption rates.
const isDated = (path) => "rate" in path;
const getRate = (path) => (isDated(path) ? path.rate : path.overlap);
const getRateLabel = (isLogDated) => (isLogDated ? "Adoption rate" : "Overlap");
const formatTimes = (ratio) => (ratio == null ? "–" : `${formatRatio(ratio)}×`);
const buildPathUrl = ({ source, target }) => buildUpdatedUrl({ source, target, page: null });
const MEASURES = new Map([
  ["", { getValue: getRate, format: formatPercent }],
  ["ratio", { getValue: (path) => path.ratio, format: formatTimes }],
  ["left", { getValue: (path) => path.left_to_invite, format: formatCount, isCount: true }],
]);

function describeRate(path) {
  const { source, target, horizon_days: days } = path;
  if (!isDated(path)) return `${formatPercent(path.overlap)} of ${source} users also use ${target}.`;
  if (path.rate === null) return `No ${source} user has ${days} days of data yet, so there is no adoption rate.`;
  return `${formatPercent(path.rate)} of new ${source} users went on to try ${target} within ${days} days.`;
}

const describeAudience = (path) =>
  `${formatQuantity(path.left_to_invite, `${isDated(path) ? "active " : ""}${path.source} user`)} ` +
  `${path.left_to_invite === 1 ? "has" : "have"} not tried ${path.target}.`;

function getTerms(path) {
  if (!isDated(path)) {
    return {
      "Left to invite": "users of the first domain who have not tried the second.",
      Overlap: "the share of the first domain's users who also use the second. " +
        "The data has no dates, so it cannot show which came first.",
      "Against average": "2× means twice the overlap of the users of all other domains.",
    };
  }
  return {
    "Left to invite": `users who were active in the first domain in the data's last ${path.active_within_days} days, ` +
      "and have not tried the second.",
    "Adoption rate": `the share who tried the second domain within ${path.horizon_days} days of starting the first.`,
    "Against average": "2× means twice the adoption rate of all new users.",
  };
}

function HeatMap({ names, paths, measure }) {
  const cells = new Map(paths.map((path) => [JSON.stringify([path.source, path.target]), path]));
  const isReliable = (path) => measure.getValue(path) != null && (measure.isCount || path.users >= MIN_RELIABLE_USERS);
  const values = paths.filter(isReliable).map(measure.getValue).sort((a, b) => a - b);
  // Each colour has about as many cells, so that one large domain does not wash out the others.
  const findQuantile = (level) => values[Math.floor((level * values.length) / LEVEL_COUNT)];
  const thresholds = [...new Set(Array.from({ length: LEVEL_COUNT }, (_, level) => findQuantile(level)))];
  const getLevel = (value) => thresholds.findLastIndex((threshold) => threshold <= value);
  const isDense = names.length > MAX_LABELED_DOMAINS;
  const renderHeader = (name, scope) => html`<th scope=${scope}><bdi title=${name}>${name}</bdi></th>`;
  function renderCell(source, target) {
    const path = cells.get(JSON.stringify([source, target]));
    if (!path) return html`<td />`;
    const text = isReliable(path) ? measure.format(measure.getValue(path)) : "too few users";
    const level = isReliable(path) ? getLevel(measure.getValue(path)) : "none";
    const label = `${source} → ${target}: ${text}`;
    // The table of paths has the same links, so the keyboard skips these.
    return html`
      <td><a href=${buildPathUrl(path)} data-level=${level} title=${label} aria-label=${label} tabindex="-1">
        ${!isDense && isReliable(path) && text}
      </a></td>`;
  }
  return html`
    <div class="scroll" tabindex="0" role="group" aria-label="Map of paths">
      <table class="heat-map ${isDense ? "dense" : ""} ${names.length > 6 ? "rotated" : ""}">
        <thead>
          <tr><td class="note">From ↓ to →</td>${names.map((name) => renderHeader(name, "col"))}</tr>
        </thead>
        <tbody>
          ${names.map((source) => html`
            <tr>${renderHeader(source, "row")}${names.map((target) => renderCell(source, target))}</tr>`)}
        </tbody>
      </table>
    </div>
    <p class="legend note">
      ${values.length > 0 && thresholds.map((value, level) => html`
        <span><i data-level=${level} /> ${measure.format(value)}+</span>`)}
      ${values.length < paths.length && html`<span><i data-level="none" /> too few users to tell</span>`}
    </p>`;
}

function PathMap({ overview, parameters, terms }) {
  const domains = overview.domains.toSorted((a, b) => b.users - a.users);
  const names = domains.slice(0, MAX_MAP_DOMAINS).map((row) => row.domain);
  const request = useRequest("explorer/paths", { sources: names, targets: names, limit: MAX_MAP_DOMAINS ** 2 });
  const options = [["", getRateLabel(overview.as_of)], ["ratio", "Against average"], ["left", "Left to invite"]];
  const [key, label] = options.find(([value]) => value === parameters.get("show")) ?? options[0];
  const scope = names.length < domains.length ? ` These are the ${names.length} largest domains.` : "";
  const renderMap = ({ paths }) => html`<${HeatMap} names=${names} paths=${paths} measure=${MEASURES.get(key)} />`;
  return html`
    <${Card} title="Map of paths" note="From the row's domain to the column's. Select a square to open it.${scope}">
      <div class="fields">
        <${ParameterSelect} label="Colour by" name="show" parameters=${parameters} options=${options} resets=${{}} />
      </div>
      <${Response} request=${request} render=${renderMap} />
      <${Glossary} terms=${{ [label]: terms[label] }} />
    <//>`;
}

function PathTable({ overview, parameters }) {
  const range = getPageRange(parameters, PAGE_SIZE);
  const getFilter = (name) => (parameters.get(name) ? [parameters.get(name)] : null);
  const request = useRequest("explorer/paths", { sources: getFilter("from"), targets: getFilter("to"), ...range });
  const options = [["", "Any domain"], ...overview.domains.map((row) => row.domain)];
  const columns = [
    { label: "Path", render: (path) => html`<a href=${buildPathUrl(path)}>${path.source} → ${path.target}</a>` },
    { label: "Left to invite", render: (path) => formatCount(path.left_to_invite) },
    { label: getRateLabel(overview.as_of), render: (path) => formatPercent(getRate(path)) },
    { label: "Against average", render: (path) => formatTimes(path.ratio) },
  ];
  const renderPaths = ({ paths }) => paths.length
    ? html`<${Table} columns=${columns} rows=${paths} />`
    : html`<${EmptyState} title="No path matches">A path leads from one domain to a different one.<//>`;
  return html`
    <${Card} title="All paths" note="Largest opportunity first: the users left to invite, times the rate.">
      <div class="fields">
        <${ParameterSelect} label="From" name="from" parameters=${parameters} options=${options} />
        <${ParameterSelect} label="To" name="to" parameters=${parameters} options=${options} />
      </div>
      <${Response} request=${request} render=${renderPaths} />
      <${Pager} count=${request.data?.count} range=${range} />
    <//>`;
}

function PathList({ overview, parameters }) {
  const request = useRequest("explorer/paths", { limit: 1 });
  const renderContent = ({ paths: [top] }) => html`
    <div class="verdict">
      <p>The largest opportunity is <a href=${buildPathUrl(top)}>from ${top.source} to ${top.target}</a>.</p>
      <p>${describeAudience(top)} ${describeRate(top)}</p>
      <p class="note">${CAVEAT}</p>
    </div>
    <div class=${overview.domains.length > 7 ? "stack" : "columns"}>
      <${PathMap} overview=${overview} parameters=${parameters} terms=${getTerms(top)} />
      <${PathTable} overview=${overview} parameters=${parameters} />
    </div>
    <${Glossary} terms=${getTerms(top)} />`;
  return html`
    <${Page} title="Opportunities"
      lead="A path is the move from one domain to another. See which ones users take, and who is left to invite.">
      ${overview.has_paths ? html`<${Response} request=${request} render=${renderContent} />` : html`
        <${EmptyState} title="This model has no paths">
          It was made by an earlier version of driprec. They will appear here when the model is next trained.
        <//>`}
    <//>`;
}

function EntryItems({ path }) {
  if (!path.entry_items?.length) {
    const reason = isDated(path) ? "Nobody has taken this path yet." : "The data has no dates, so this is unknown.";
    return html`<${Card} title="Entry items" note="What users choose first in ${path.target}."><p>${reason}</p><//>`;
  }
  const renderName = (item) =>
    html`<bdi>${getItemName(item)}</bdi> ${item.title && html`<bdi class="note">id ${item.item}</bdi>`}`;
  const columns = [
    { label: "Item", render: renderName },
    { label: "Users", render: (item) => formatCount(item.users) },
    { label: "Share", render: (item) => formatPercent(item.users / path.adopters) },
  ];
  const adopters = formatQuantity(path.adopters, "user");
  return html`
    <${Card} title="Entry items" note="What the ${adopters} who took this path most often chose first.">
      <${Table} columns=${columns} rows=${path.entry_items} />
    <//>`;
}

function PathDetails({ path, overview, parameters }) {
  const { source, target, active_within_days: activeDays } = path;
  const interval = path.rate != null && [path.rate_low, path.rate_high].map(formatPrecisePercent).join(" to ");
  const average = formatPercent(path.base_rate ?? path.base_overlap);
  const figures = [
    ["Left to invite", formatCount(path.left_to_invite), activeDays && `active in the last ${activeDays} days`],
    [getRateLabel(isDated(path)), formatPercent(getRate(path)), interval && `likely ${interval}`],
    ["Against average", formatTimes(path.ratio), `the average into ${target} is ${average}`],
    path.median_days != null && ["Typical wait", formatQuantity(path.median_days, "day"), "among those who adopt"],
  ];
  const notice = path.users < MIN_RELIABLE_USERS && {
    title: "Too few users to be sure",
    detail: `These figures rest on only ${formatQuantity(path.users, "user")}.`,
  };
  const search = { tried: source, untried: target, active_within_days: activeDays, order: "activity" };
  const buildUserUrl = (id) => buildUrl("users", { id, domain: target, tried: source, untried: target });
  return html`
    <div class="verdict"><p>${describeRate(path)}</p><p class="note">${CAVEAT}</p></div>
    <${Notices} notices=${[notice]} />
    <${Figures} figures=${figures} />
    <div class="columns">
      <${EntryItems} path=${path} />
      <${Card} title="Next step">
        <p>
          A plan picks the users who are likeliest to try ${target}, from all domains.${" "}
          Its forecast is often lower than the rate above, because the keenest users have moved already.
        </p>
        <div class="actions">
          <a class="button primary" href=${buildUrl("campaigns", { domain: target })}>Plan a campaign for ${target}</a>
        </div>
      <//>
    </div>
    <${Card} title="Users left to invite" note="The longest histories come first. Open a user to see what to offer.">
      <${UserList} overview=${overview} search=${search} range=${getPageRange(parameters, PAGE_SIZE)}
        buildUserUrl=${buildUserUrl} />
    <//>`;
}

function PathView({ overview, parameters }) {
  const [source, target] = [parameters.get("source"), parameters.get("target")];
  const request = useRequest("explorer/paths", { sources: [source], targets: [target] });
  const renderPath = ({ paths: [path] }) => path
    ? html`<${PathDetails} path=${path} overview=${overview} parameters=${parameters} />`
    : html`<${EmptyState} title="This model has no such path">Go back to choose another.<//>`;
  return html`
    <${Page} title="From ${source} to ${target}" back=${{ url: buildPathUrl({}), label: "All opportunities" }}>
      <${Response} request=${request} render=${renderPath} />
    <//>`;
}

export function OpportunitiesScreen(properties) {
  const hasPath = properties.parameters.get("source") && properties.parameters.get("target");
  return html`<${hasPath ? PathView : PathList} ...${properties} />`;
}
