import { useLayoutEffect, useRef } from "preact/hooks";
import { useRequest } from "./api.js";
import { Card, downloadFile, Figures, Glossary, html, Notices, Response, Table } from "./components.js";
import { formatCount, formatMessage, formatPercent, formatPoints } from "./format.js";

const TIMEOUT_SECONDS = 150; // above the server's limit, whose message is more specific
const sumColumn = (rows, name) => rows.reduce((total, row) => total + row[name], 0);
const listDomains = (rows) => rows.map((row) => row.domain).join(", ");

function findNotices(plan) {
  const selectRows = (predicate) => plan.domains.filter(predicate);
  const unspent = selectRows((row) => row.treatment_users < row.budget);
  const tooSmall = selectRows((row) => row.treatment_users && row.treatment_users < (row.required_budget ?? Infinity));
  const unforecast = selectRows((row) => row.treatment_users && row.base_rate === null);
  return [
    !plan.control_users && {
      title: "No control group",
      detail: "You will not be able to tell whether the campaign worked.",
    },
    plan.control_users > 0 && tooSmall.length > 0 && {
      title: `A rise of ${formatPoints(plan.min_effect)} could go unnoticed in ${listDomains(tooSmall)}`,
      detail: "You can still run the campaign. More messages, or a larger control group, detect smaller effects.",
    },
    unspent.length > 0 && {
      title: `Part of the budget is unspent in ${listDomains(unspent)}`,
      detail: "The other users have tried it, have opted out, are in the control group, or get another message.",
    },
    unforecast.length > 0 && {
      title: `There is no forecast for ${listDomains(unforecast)}`,
      detail: "The detectable rise assumes the worst case. Enter the usual adoption rate under “More options”.",
    },
  ];
}

function PlanSummary({ plan }) {
  const { domains, horizon_days: days } = plan;
  const hasForecast = domains.some((row) => row.expected_adopters !== null);
  const neededLabel = `Messages to detect ${formatPoints(plan.min_effect)}`;
  const adopterCount = sumColumn(domains, "expected_adopters");
  const downloadPlan = () => downloadFile(plan.file_name, plan.file_content, "text/csv");
  const figures = [
    ["Messages", formatCount(sumColumn(domains, "treatment_users")), `to ${formatCount(plan.treatment_users)} users`],
    ["Control group", formatCount(plan.control_users), "users who get no message"],
    domains.every((row) => row.expected_adopters !== null) &&
      ["Expected adopters", `About ${formatCount(adopterCount)}`, `in ${days} days, even with no message`],
  ];
  function describeEffect({ detectable_effect: effect, base_rate: rate }) {
    if (effect === null) return "None";
    const rates = rate !== null && `(${formatPercent(rate)} → ${formatPercent(rate + effect)})`;
    return html`${formatPoints(effect)} <span class="note">${rates}</span>`;
  }
  const columns = [
    { label: "Domain", render: (row) => html`<bdi>${row.domain}</bdi>` },
    { label: "Messages", render: (row) => formatCount(row.treatment_users) },
    { label: "Control group", render: (row) => formatCount(row.control_users) },
    hasForecast && { label: "Expected adopters", render: (row) => formatCount(row.expected_adopters) },
    { label: "Detectable rise", render: describeEffect },
    { label: neededLabel, render: (row) => formatCount(row.required_budget) },
  ];
  const terms = {
    "Expected adopters": hasForecast &&
      `invited users who would adopt within ${days} days even with no message. The campaign's effect comes on top.`,
    "Detectable rise":
      "the smallest rise in the adoption rate that you would detect 4 times out of 5. From 4% to 5% is 1 point.",
  };
  return html`
    <${Figures} figures=${figures} />
    <${Card} title="Campaign ${plan.campaign}">
      <${Table} isWide columns=${columns} rows=${domains} />
      <${Glossary} terms=${terms} />
      <${Notices} notices=${findNotices(plan)} />
      ${plan.warnings.map((warning) => html`<p>${formatMessage(warning)}</p>`)}
    <//>
    <${Card} title="Run it">
      <ol class="instructions">
        <li>Download the campaign file. Each row is a user and the domain to invite them to.</li>
        <li>Message <strong>only the rows whose group is “treatment”</strong>. The “control” rows must get nothing.</li>
        <li>Keep the file unchanged. Your data team needs it to measure the result.</li>
      </ol>
      <div class="actions">
        <button type="button" class="primary" onClick=${downloadPlan}>Download the campaign file</button>
        <span class="note"><bdi>${plan.file_name}</bdi></span>
      </div>
      <p class="note">For your data team, this command writes the same file:</p>
      <pre><code>${plan.command}</code></pre>
    <//>`;
}

export function PlanResult({ body }) {
  const request = useRequest("explorer/plan", body, { timeoutSeconds: TIMEOUT_SECONDS });
  const section = useRef(null);
  useLayoutEffect(() => {
    section.current.focus({ preventScroll: true });
    section.current.scrollIntoView();
  }, [request.data, request.error]);
  const renderPlan = (plan) => html`<${PlanSummary} plan=${plan} />`;
  return html`
    <section class="stack result" aria-label="The plan" tabindex="-1" ref=${section}>
      <${Response} request=${request} label="Choosing users…" render=${renderPlan} />
    </section>`;
}
