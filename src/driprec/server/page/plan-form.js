import { useState } from "preact/hooks";
import { html, ignoreRepeatedClicks, Input, Select } from "./components.js";
import { formatCount } from "./format.js";

const ADVANCED_SETTINGS = { max_messages: "1", min_effect: "1", base_rate: "", explore: "" };
/** The text of each field. Shares are in percent. */
export const DEFAULT_SETTINGS = { campaign: "", control: "20", exclude: "", user_column: "", ...ADVANCED_SETTINGS };
export const createBudgetRow = (domain) => ({ domain, budget: "1000", value: "" });

const NumberInput = (properties) => html`<${Input} type="number" step="any" min="0" ...${properties} />`;

function BudgetRows({ overview, rows, onRows }) {
  const unused = overview.domains.map((row) => row.domain).filter((name) => !rows.some((row) => row.domain === name));
  function renderRow(row, index) {
    const bindField = (name) => ({
      value: row[name],
      onValue: (value) => onRows(rows.with(index, { ...row, [name]: value })),
    });
    const untriedCount = overview.domains.find(({ domain }) => domain === row.domain)?.untried_users;
    return html`
      <div class="fields budget" role="group" aria-label="Budget for ${row.domain}">
        <${Select} label="Invite to" options=${[row.domain, ...unused].sort()} ...${bindField("domain")}
          hint=${untriedCount >= 0 && `${formatCount(untriedCount)} users have not tried it`} />
        <${NumberInput} label="Messages" min="1" step="1" required ...${bindField("budget")} />
        ${rows.length > 1 && html`
          <${NumberInput} label="Value of an adopter" placeholder="1" ...${bindField("value")} />
          <button type="button" aria-label="Remove ${row.domain}"
            onClick=${ignoreRepeatedClicks(() => onRows(rows.toSpliced(index, 1)))}>Remove</button>`}
      </div>`;
  }
  const addRow = () => onRows([...rows, createBudgetRow(unused[0])]);
  return html`
    ${rows.map(renderRow)}
    <div class="actions">
      ${unused.length > 0 && html`<button type="button" onClick=${addRow}>Add a domain</button>`}
      ${rows.length > 1 && html`
        <span class="note">A domain with a higher value gets first pick of the users who suit several.</span>`}
    </div>`;
}

async function readUpload(file, maxBytes) {
  if (file.size > maxBytes) throw new Error(`That file is larger than the limit of ${Math.floor(maxBytes / 1e6)} MB.`);
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, content: reader.result.split(";base64,")[1] ?? "" });
    reader.onerror = () => reject(new Error("That file cannot be read. Choose it again."));
    reader.readAsDataURL(file);
  });
}

/** A list that is named but not loaded blocks the form, so a plan never omits it silently. */
function OptOutField({ name, isLoaded, maxBytes, onUpload }) {
  const [error, setError] = useState("");
  function setList(listName, upload = null) {
    setError("");
    onUpload(listName, upload);
  }
  async function chooseFile({ target }) {
    const [file] = target.files;
    if (!file) return;
    setList(file.name);
    try {
      setList(file.name, await readUpload(file, maxBytes));
    } catch ({ message }) {
      target.value = "";
      setError(message);
    }
  }
  const hint = name
    ? `Choose ${name} again, or remove it.`
    : "Optional. Users who must not be contacted: a CSV or Excel file with a column called “user”.";
  return html`
    <div class="field">
      ${isLoaded ? html`<p class="label">Opt-out list</p>` : html`
        <${Input} key=${name} label="Opt-out list" type="file" required=${Boolean(name)} hint=${hint}
          onChange=${chooseFile} />`}
      ${error && html`<p class="error" role="alert">${error}</p>`}
      ${name && html`
        <div class="actions">
          ${isLoaded && html`<bdi>${name}</bdi>`}
          <button type="button" onClick=${() => setList("")}>Remove the list</button>
        </div>`}
    </div>`;
}

export function PlanForm({ overview, draft, upload, onChange, onUpload, onSubmit }) {
  const bindField = (name) => ({ value: draft[name], onValue: (value) => onChange({ [name]: value }) });
  const [isAdvanced] = useState(Object.entries(ADVANCED_SETTINGS).some(([name, value]) => draft[name] !== value));
  const revealField = ({ target }) => target.closest("details")?.setAttribute("open", "");
  return html`
    <form class="stack" onSubmit=${onSubmit} onInvalidCapture=${revealField}>
      <${BudgetRows} overview=${overview} rows=${draft.rows} onRows=${(rows) => onChange({ rows })} />
      <hr />
      <div class="fields wide">
        <${Input} label="Campaign name" maxlength="100" placeholder=${overview.as_of} ...${bindField("campaign")}
          hint="The name decides who is in the control group. Use a new one for each campaign." />
        <${NumberInput} label="Control group (%)" max="50" required ...${bindField("control")}
          hint="Similar users who get no message, so that you can measure the effect. They cost no budget." />
        <${OptOutField} name=${draft.exclude} isLoaded=${upload?.name === draft.exclude}
          maxBytes=${overview.max_upload_bytes} onUpload=${onUpload} />
        ${draft.exclude && html`
          <${Input} label="Column with the ids" placeholder="user" maxlength="100" ...${bindField("user_column")}
            hint="Needed only if that column has another name." />`}
      </div>
      <details open=${isAdvanced}>
        <summary>More options</summary>
        <div class="fields wide">
          <${NumberInput} label="Most messages per user" min="1" max="1000" step="1" required
            hint="Above 1, a user can be invited to several domains." ...${bindField("max_messages")} />
          <${NumberInput} label="Rise worth detecting (points)" min="0.001" max="99" required
            hint="1 point is a rise in adoption from, say, 4% to 5%." ...${bindField("min_effect")} />
          <${NumberInput} label="Usual adoption rate (%)" max="99"
            hint="With no message. Leave it empty to use the model's forecast." ...${bindField("base_rate")} />
          <${NumberInput} label="Random invitations (%)" max="100" placeholder="0"
            hint="Budget spent on random users, to learn who responds." ...${bindField("explore")} />
        </div>
      </details>
      <div class="actions">
        <button class="primary">Preview the plan</button>
        <span class="note">No message is sent, and nothing is saved.</span>
      </div>
    </form>`;
}
