import { h } from "preact";
import { useMemo } from "preact/hooks";
import { useRequest } from "./api.js";
import { downloadFile, EmptyState, getPageRange, html, Page, Pager, Response } from "./components.js";
import { formatDate } from "./format.js";
import { buildUpdatedUrl } from "./router.js";

const PAGE_SIZE = 20;
// A report is a file on disk, so only these tags and attributes are copied from it into the console.
const TAGS = new Set(
  "br code dd details div dl dt em figcaption figure h2 h3 img li ol p picture source span strong summary".split(" ")
    .concat("table", "tbody", "td", "th", "thead", "tr", "ul"),
);
const ATTRIBUTES = new Set(["alt", "class", "colspan", "media", "open", "scope", "src", "srcset", "tabindex"]);

function convertNode(node) {
  if (node.nodeType === Node.TEXT_NODE) return node.data;
  if (!TAGS.has(node.localName)) return null;
  const attributes = [...node.attributes]
    .filter(({ name, value }) => ATTRIBUTES.has(name) && (!name.startsWith("src") || /^data:image\/\S+$/.test(value)))
    .map(({ name, value }) => [name, name === "open" || value]);
  return h(node.localName, Object.fromEntries(attributes), [...node.childNodes].map(convertNode));
}

function ReportBody({ report }) {
  const content = useMemo(() => {
    // The head is skipped, because even parsing its inline style would violate the Content-Security-Policy.
    const page = new DOMParser().parseFromString(report.html.slice(report.html.indexOf("<main")), "text/html");
    return [...(page.querySelector("main")?.childNodes ?? [])].map(convertNode);
  }, [report]);
  const downloadReport = () => downloadFile(report.name.split("/").at(-1), report.html, "text/html");
  return html`
    <div class="actions">
      <button type="button" onClick=${downloadReport}>Download to share</button>
      <span class="note"><bdi>${report.name}</bdi>, ${formatDate(report.modified_at)}</span>
    </div>
    <article class="report">${content}</article>`;
}

function ReportView({ name }) {
  const request = useRequest("explorer/report", { name });
  const back = { url: buildUpdatedUrl({ name: null }), label: "All reports" };
  return html`
    <${Page} title=${request.data?.title ?? "Report"} back=${back}>
      <${Response} request=${request} render=${(report) => html`<${ReportBody} report=${report} />`} />
    <//>`;
}

function ReportList({ parameters }) {
  const request = useRequest("explorer/reports");
  const range = getPageRange(parameters, PAGE_SIZE);
  function renderReports({ reports, has_directory: hasDirectory }) {
    if (!hasDirectory) {
      return html`
        <${EmptyState} title="Reports are not set up">
          Ask whoever runs this server to start it with <code>--reports</code> and the directory that holds them.
        <//>`;
    }
    if (!reports.length) {
      return html`
        <${EmptyState} title="No reports yet">
          They appear here when your data team saves the result of a campaign or a test in the reports directory.
        <//>`;
    }
    return html`
      <ul class="stack">
        ${reports.slice(range.offset).slice(0, PAGE_SIZE).map(({ name, title, verdict, modified_at: date }) => html`
          <li>
            <a class="card" href=${buildUpdatedUrl({ name })}>
              <strong><bdi>${title}</bdi></strong>
              <span>${verdict}</span>
              <span class="note">${formatDate(date)} · <bdi>${name}</bdi></span>
            </a>
          </li>`)}
      </ul>
      <${Pager} count=${reports.length} range=${range} />`;
  }
  return html`
    <${Page} title="Reports" lead="What campaigns achieved, and how accurate the model was in tests. Newest first.">
      <${Response} request=${request} render=${renderReports} />
    <//>`;
}

export function ReportsScreen({ parameters }) {
  const name = parameters.get("name");
  return name ? html`<${ReportView} name=${name} />` : html`<${ReportList} parameters=${parameters} />`;
}
