import { render } from "preact";
import { useLayoutEffect, useState } from "preact/hooks";
import { session, useRequest } from "./api.js";
import { CampaignsScreen } from "./campaigns.js";
import { EmptyState, html, Input, Page, Response } from "./components.js";
import { OpportunitiesScreen } from "./opportunities.js";
import { OverviewScreen } from "./overview.js";
import { ReportsScreen } from "./reports.js";
import { buildUrl, useRoute } from "./router.js";
import { UsersScreen } from "./users.js";

const SCREENS = new Map([
  ["overview", { label: "Overview", Screen: OverviewScreen }],
  ["opportunities", { label: "Opportunities", Screen: OpportunitiesScreen }],
  ["users", { label: "Users", Screen: UsersScreen }],
  ["campaigns", { label: "Campaigns", Screen: CampaignsScreen }],
  ["reports", { label: "Reports", Screen: ReportsScreen }],
]);

function useSessionEvent(type, listener) {
  useLayoutEffect(() => {
    session.events.addEventListener(type, listener);
    return () => session.events.removeEventListener(type, listener);
  });
}

function KeyForm({ onUnlock }) {
  const [key, setKey] = useState("");
  const [isWrong, setIsWrong] = useState(Boolean(session.key));
  function submitKey(event) {
    event.preventDefault();
    if (!/^[!-~]+$/.test(key.trim())) return setIsWrong(true); // other characters are invalid in a header
    session.key = key.trim();
    onUnlock();
  }
  return html`
    <${Page} title="Enter the access key" lead="This console shows users' histories, so it is locked.">
      <form class="card narrow" onSubmit=${submitKey}>
        <${Input} label="API key" type="password" required value=${key} onValue=${setKey}
          hint="Ask whoever runs this server. The key is forgotten when you close or reload the page." />
        ${isWrong && html`<p class="error" role="alert">That key is wrong.</p>`}
        <div class="actions"><button class="primary">Unlock</button></div>
      </form>
    <//>`;
}

function MissingScreen() {
  return html`
    <${Page} title="Page not found">
      <${EmptyState} title="This address is not part of the console">Choose a page from the menu above.<//>
    <//>`;
}

function Content({ route }) {
  const request = useRequest("explorer/overview");
  const [isOutdated, setIsOutdated] = useState(false);
  useSessionEvent("model", ({ detail }) => request.data && detail !== request.data.model && setIsOutdated(true));
  function refreshModel() {
    setIsOutdated(false);
    request.retry();
  }
  const Screen = SCREENS.get(route.screen)?.Screen ?? MissingScreen;
  return html`
    ${isOutdated && html`
      <p class="banner" role="status">
        A new model is live, and parts of this page may be from the old one.
        <button type="button" onClick=${refreshModel}>Refresh</button>
      </p>`}
    <${Response} request=${request}
      render=${(overview) => html`<${Screen} overview=${overview} parameters=${route.parameters} />`} />`;
}

function App() {
  const route = useRoute();
  const [isLocked, setIsLocked] = useState(false);
  useSessionEvent("unauthorized", () => setIsLocked(true));
  return html`
    <header class="site-header">
      <span class="brand">driprec</span>
      <nav aria-label="Console">
        ${[...SCREENS].map(([screen, { label }]) => html`
          <a href=${buildUrl(screen)} aria-current=${screen === route.screen ? "page" : null}>${label}</a>`)}
      </nav>
    </header>
    <main>
      ${isLocked ? html`<${KeyForm} onUnlock=${() => setIsLocked(false)} />` : html`<${Content} route=${route} />`}
    </main>`;
}

render(html`<${App} />`, document.getElementById("app"));
