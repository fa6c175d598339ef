// The URL has the submitted settings of a plan. The opt-out list is only named there.
import { useEffect, useMemo, useState } from "preact/hooks";
import { sendRequest } from "./api.js";
import { Card, EmptyState, html, Notices, Page } from "./components.js";
import { createBudgetRow, DEFAULT_SETTINGS, PlanForm } from "./plan-form.js";
import { PlanResult } from "./plan-result.js";
import { buildUrl, navigateTo } from "./router.js";

const LEAD = "Say how many messages you can send. " +
  "The plan picks the users who are likeliest to adopt each domain, which means to try it for the first time.";

/** Parse the repeats of NAME=VALUE. A name may contain "=". */
function parseAssignments(parameters, name) {
  return new Map(parameters.getAll(name).map((text) => text.match(/^(.*?)(?:=([^=]*))?$/s).slice(1)));
}

function parseSettings(parameters, overview) {
  const [budgets, values] = [parseAssignments(parameters, "budget"), parseAssignments(parameters, "value")];
  const rows = [...budgets].map(([domain, budget]) => ({ domain, budget, value: values.get(domain) ?? "" }));
  if (!rows.length) rows.push(createBudgetRow(parameters.get("domain") ?? overview.domains[0].domain));
  const entries = Object.entries(DEFAULT_SETTINGS).map(([name, value]) => [name, parameters.get(name) ?? value]);
  return { rows, ...Object.fromEntries(entries) };
}

function buildSettingsUrl({ rows, ...settings }) {
  return buildUrl("campaigns", {
    budget: rows.map((row) => `${row.domain}=${row.budget}`),
    value: rows.filter((row) => row.value).map((row) => `${row.domain}=${row.value}`),
    ...Object.fromEntries(Object.entries(settings).filter(([name, value]) => value !== DEFAULT_SETTINGS[name])),
  });
}

function buildPlanBody(settings, upload) {
  const parsePercent = (text) => (text === "" ? null : Number((text / 100).toPrecision(12)));
  const collectNumbers = (name) =>
    Object.fromEntries(settings.rows.filter((row) => row[name]).map((row) => [row.domain, Number(row[name])]));
  const exclusion = settings.exclude && {
    exclude_name: upload.name,
    exclude_content: upload.content,
    user_column: settings.user_column.trim() || null,
  };
  return JSON.stringify({
    budgets: collectNumbers("budget"),
    values: collectNumbers("value"),
    campaign: settings.campaign.trim() || null,
    max_messages: Number(settings.max_messages),
    control: parsePercent(settings.control),
    min_effect: parsePercent(settings.min_effect),
    base_rate: parsePercent(settings.base_rate),
    explore: parsePercent(settings.explore),
    ...exclusion,
  });
}

function CampaignPlanner({ overview, parameters }) {
  const submitted = useMemo(() => parseSettings(parameters, overview), [String(parameters)]);
  const [edit, setEdit] = useState(null);
  const [upload, setUpload] = useState(null);
  const [submittedUpload, setSubmittedUpload] = useState(null);
  // An edit applies only to the URL under which it was made.
  const getDraft = (lastEdit) => (lastEdit?.base === submitted ? lastEdit.draft : submitted);
  const updateDraft = (changes) => setEdit((last) => ({ base: submitted, draft: { ...getDraft(last), ...changes } }));
  const draft = getDraft(edit);
  useEffect(() => void sendRequest("explorer/planner", "{}").catch(() => {}), []); // the plan reports any failure

  const lacksUpload = Boolean(submitted.exclude) && submittedUpload?.name !== submitted.exclude;
  const isEdited = JSON.stringify(draft) !== JSON.stringify(submitted) || (draft.exclude && upload !== submittedUpload);
  const body = useMemo(() => lacksUpload || buildPlanBody(submitted, submittedUpload), [submitted, submittedUpload]);
  function submitPlan(event) {
    event.preventDefault();
    if (draft.exclude && upload?.name !== draft.exclude) return; // the file is still being read
    setSubmittedUpload(upload);
    navigateTo(buildSettingsUrl(draft));
  }
  function changeUpload(exclude, file) {
    updateDraft({ exclude });
    setUpload(file);
  }
  function renderResult() {
    if (isEdited) return html`<${EmptyState} title="The settings have changed">Preview the plan again.<//>`;
    if (!lacksUpload) return html`<${PlanResult} body=${body} />`;
    const detail = `This plan leaves out the users in ${submitted.exclude}. Choose that file again above.`;
    return html`<${Notices} notices=${[{ title: "A link does not carry the opt-out list", detail }]} />`;
  }
  return html`
    <${Card} title="Settings">
      <${PlanForm} overview=${overview} draft=${draft} upload=${upload}
        onChange=${updateDraft} onUpload=${changeUpload} onSubmit=${submitPlan} />
    <//>
    ${parameters.has("budget") && renderResult()}`;
}

export function CampaignsScreen(properties) {
  return html`
    <${Page} title="Campaigns" lead=${LEAD}>
      ${properties.overview.users
        ? html`<${CampaignPlanner} ...${properties} />`
        : html`<${EmptyState} title="There is nobody to invite">This model stores no users. Ask for one that does.<//>`}
    <//>`;
}
