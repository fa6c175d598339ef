import { Bar, Card, Figures, getPageRange, Glossary, html, Notices, Page, Pager, Table, Tag } from "./components.js";
import { formatCount, formatDate, formatPercent, formatQuantity, formatRatio } from "./format.js";
import { buildUrl } from "./router.js";

const PAGE_SIZE = 15;
const NEXT_STEPS = [
  ["opportunities", "Where is the opportunity?", "Which domains lead to which, and who is left to invite."],
  ["users", "What should a user try?", "One user's history, suggestions and the reasons for them."],
  ["campaigns", "Whom do we invite?", "A list within your budget, with a control group."],
  ["reports", "Did it work?", "Results of campaigns and accuracy tests."],
];

function describeAccuracy({ ndcg, popularity_ndcg: baseline }, verdict) {
  if (verdict === "unclear") return "The difference from a most-popular list is small enough to be chance.";
  const ratio = ndcg / baseline;
  const comparison = ratio < 2
    ? `${formatPercent(Math.abs(ratio - 1))} ${verdict} than`
    : baseline ? `${formatRatio(ratio)} times as high as` : "better than";
  return `The suggestions score ${comparison} a most-popular list.`;
}

function Accuracy({ validation, verdict }) {
  if (!validation) return html`<p>It could not be tested, because too few users are in two or more domains.</p>`;
  const { ndcg, popularity_ndcg: baseline, users, horizon_days: days } = validation;
  const maximum = Math.max(ndcg, baseline) || 1;
  const test = validation.protocol === "later-adoption"
    ? `The last ${days} days were hidden from the model. ` +
      `It then made suggestions for ${formatCount(users)} users who tried a new domain in that time.`
    : `Some domains of ${formatCount(users)} users were hidden from the model. It then made suggestions for them.`;
  return html`
    <p class="headline">${describeAccuracy(validation, verdict)}</p>
    <dl class="comparison">
      <dt>This model</dt>
      <dd><${Bar} share=${ndcg / maximum}>${ndcg.toFixed(3)}<//></dd>
      <dt>Most popular</dt>
      <dd><${Bar} share=${baseline / maximum} isMuted>${baseline.toFixed(3)}<//></dd>
    </dl>
    <p class="note">
      ${test} The score (NDCG@20) is higher the more of their real choices were near the top of 20 suggestions. A
      perfect score of 1 is out of reach in practice, so the comparison is what counts.
    </p>`;
}

function Domains({ overview, parameters }) {
  const domains = overview.domains.toSorted((a, b) => b.users - a.users);
  const range = getPageRange(parameters, PAGE_SIZE);
  const columns = [
    { label: "Domain", render: (row) => html`<bdi>${row.domain}</bdi> ${row.is_new && html`<${Tag}>little data<//>`}` },
    {
      label: "Users",
      isText: true,
      render: (row) => html`<${Bar} share=${row.users / domains[0].users}>${formatCount(row.users)}<//>`,
    },
    { label: "Also in another", render: (row) => formatPercent(row.users ? row.shared_users / row.users : null) },
    { label: "Items", render: (row) => formatCount(row.items) },
    overview.users > 0 && {
      label: "Not tried yet",
      render: ({ domain, untried_users: count }) =>
        html`<a href=${buildUrl("users", { untried: domain })}>${formatCount(count)}</a>`,
    },
  ];
  const terms = {
    "Also in another": "the share of its users who use another domain too. The model learns from them.",
    "Not tried yet":
      overview.users > 0 && `users who could be invited. A domain counts as tried after ${overview.tried_rule}.`,
  };
  return html`
    <${Card} title="Domains">
      <${Table} isWide columns=${columns} rows=${domains.slice(range.offset, range.offset + PAGE_SIZE)} />
      <${Pager} count=${domains.length} range=${range} />
      <${Glossary} terms=${terms} />
    <//>`;
}

export function OverviewScreen({ overview, parameters }) {
  const { age_days: age, domains, notices, sources } = overview;
  const sumDomains = (name) => domains.reduce((total, domain) => total + domain[name], 0);
  const interactions = formatQuantity(sumDomains("interactions"), "interaction");
  const figures = [
    ["Model trained", age ? `${formatQuantity(age, "day")} ago` : "Today", formatDate(overview.trained_at)],
    ["Data up to", overview.as_of ? formatDate(overview.as_of) : "No dates", interactions],
    ["Users", formatCount(overview.users), `in ${formatQuantity(domains.length, "domain")}`],
    ["Items", formatCount(sumDomains("items")), "that can be suggested"],
  ];
  return html`
    <${Page} title="Overview"
      lead="A domain is one of your services or categories. The model suggests items from those a user has not tried.">
      <${Figures} figures=${figures} />
      <div class="columns">
        <${Card} title="How good are the suggestions?"><${Accuracy} ...${overview} /><//>
        <${Card} title="Needs attention">
          <${Notices} notices=${notices} />
          ${!notices.length && html`<p>Nothing. The model is recent, and no problem was found.</p>`}
        <//>
      </div>
      <ul class="steps">
        ${NEXT_STEPS.map(([screen, question, answer]) => html`
          <li>
            <a class="card" href=${buildUrl(screen)}><strong>${question}</strong><span class="note">${answer}</span></a>
          </li>`)}
      </ul>
      <${Domains} overview=${overview} parameters=${parameters} />
      <p class="note">Model ${overview.model}${sources.length > 0 && `, trained on ${sources.join(", ")}`}</p>
    <//>`;
}
