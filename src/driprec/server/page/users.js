import { TYPING_DELAY_MS, useRequest } from "./api.js";
import {
  Card, EmptyState, getPageRange, html, Input, Page, Pager, ParameterSelect, Response, Table, Tag,
} from "./components.js";
import { formatCount, formatDate, getItemName } from "./format.js";
import { buildUpdatedUrl, navigateTo, updateParameters } from "./router.js";
import { UserView } from "./user.js";

const PAGE_SIZE = 15;
const MAX_TAGS = 4;

export function UserList({ overview, search, range, buildUserUrl }) {
  const delayMs = search.text || search.item_text ? TYPING_DELAY_MS : 0;
  const request = useRequest("explorer/users", { ...search, ...range }, { delayMs });
  const renderTried = ({ tried }) => html`
    <span class="tags">
      ${tried.slice(0, MAX_TAGS).map((name) => html`<${Tag}>${name}<//>`)}
      ${tried.length > MAX_TAGS && html`<span class="note">and ${tried.length - MAX_TAGS} more</span>`}
      ${!tried.length && html`<span class="note">None</span>`}
    </span>`;
  const columns = [
    { label: "User", render: ({ id }) => html`<a href=${buildUserUrl(id)}><bdi>${id}</bdi></a>` },
    { label: "Has tried", isText: true, render: renderTried },
    overview.has_titles && {
      label: overview.as_of ? "Latest item" : "One of their items",
      isText: true,
      isOptional: true,
      render: ({ latest_item: item }) => item && html`<bdi>${getItemName(item)}</bdi>`,
    },
    { label: "Items", render: (row) => formatCount(row.item_count) },
    overview.as_of && { label: "Last active", render: (row) => formatDate(row.latest_item?.date) },
  ];
  function renderUsers({ users, summaries }) {
    const rows = users.map((id, index) => ({ id, ...summaries[index] }));
    if (rows.length) return html`<${Table} isWide columns=${columns} rows=${rows} />`;
    if (!overview.users) return html`<${EmptyState} title="This model stores no users">Nobody can be listed.<//>`;
    const hint = search.text ? "Check the id, or remove a filter." : "Nobody in this model meets these conditions.";
    return html`<${EmptyState} title="No user matches">${hint}<//>`;
  }
  return html`
    <${Response} request=${request} render=${renderUsers} />
    <${Pager} count=${request.data?.count} range=${range} />`;
}

function UserBrowser({ overview, parameters }) {
  const search = {
    text: parameters.get("search") ?? "",
    item_text: parameters.get("item") ?? "",
    tried: parameters.get("tried"),
    untried: parameters.get("untried"),
    order: parameters.get("order") ?? "id",
  };
  const domains = [["", "Any domain"], ...overview.domains.map((row) => row.domain)];
  const bindText = (name) => (value) => updateParameters({ [name]: value, page: null }, { replace: true });
  const buildUserUrl = (id) => buildUpdatedUrl({ id });
  const openUser = ({ key, isComposing }) =>
    key === "Enter" && !isComposing && search.text.trim() && navigateTo(buildUserUrl(search.text.trim()));
  return html`
    <${Page} title="Users" lead=${html`
      Open a user to see what to offer them and why, or <a href=${buildUpdatedUrl({ new: 1 })}>make up a history</a>.`}>
      <${Card} title="Find a user">
        <div class="fields" role="search">
          <${Input} label="User id" type="search" placeholder="Any part of it" maxlength="200" autocapitalize="off"
            spellcheck=${false} value=${search.text} onValue=${bindText("search")} onKeyDown=${openUser} />
          <${Input} label="Item in their history" type="search"
            placeholder=${overview.has_titles ? "Title or id" : "Item id"}
            maxlength="200" value=${search.item_text} onValue=${bindText("item")} />
          <${ParameterSelect} label="Has tried" name="tried" parameters=${parameters} options=${domains} />
          <${ParameterSelect} label="Has not tried" name="untried" parameters=${parameters} options=${domains} />
          <${ParameterSelect} label="Sort by" name="order" parameters=${parameters}
            options=${[["", "Id"], ["activity", "Most items"]]} />
        </div>
        <${UserList} overview=${overview} search=${search} range=${getPageRange(parameters, PAGE_SIZE)}
          buildUserUrl=${buildUserUrl} />
      <//>
    <//>`;
}

export function UsersScreen(properties) {
  const id = properties.parameters.get("id");
  const View = id || properties.parameters.has("new") ? UserView : UserBrowser;
  return html`<${View} key=${id} ...${properties} />`;
}
