// Values are interpolated as text nodes or attributes, never parsed as markup.
import htm from "htm";
import { h } from "preact";
import { useId, useLayoutEffect, useRef } from "preact/hooks";
import { formatCount, formatMessage } from "./format.js";
import { getInteger, updateParameters } from "./router.js";

export const html = htm.bind(h);

/** A view with its heading. A new `title` moves the focus to it, as loading a page would. */
export function Page({ title, lead, back, children }) {
  const heading = useRef(null);
  useLayoutEffect(() => {
    document.title = `${title} – driprec`;
    heading.current.focus({ preventScroll: true });
    scrollTo(0, 0);
  }, [title]);
  return html`
    <header class="page-header">
      ${back && html`<a class="back" href=${back.url}>← ${back.label}</a>`}
      <h1 ref=${heading} tabindex="-1">${title}</h1>
      ${lead && html`<p class="lead">${lead}</p>`}
    </header>
    ${children}`;
}

export function Card({ title, note, children }) {
  const id = useId();
  return html`
    <section class="card" aria-labelledby=${id}>
      <div><h2 id=${id}>${title}</h2>${note && html`<p class="note">${note}</p>`}</div>
      ${children}
    </section>`;
}

/** Render the loading or error state of `request`, or else `render(data)`. */
export function Response({ request, render, label = "Loading…" }) {
  const container = useRef(null);
  // The loading state keeps the height of what it replaces, so that the page does not jump.
  const minHeight = request.data || request.error ? null : `${container.current?.offsetHeight ?? 0}px`;
  function renderState() {
    if (request.data) return render(request.data);
    if (!request.error) return html`<p class="loading" role="status">${label}</p>`;
    return html`
      <div class="failure" role="alert">
        <p>That did not work</p>
        <p>${formatMessage(request.error)}</p>
        <p><button type="button" onClick=${request.retry}>Try again</button></p>
      </div>`;
  }
  return html`<div class="response" ref=${container} style=${{ minHeight }}>${renderState()}</div>`;
}

export function EmptyState({ title, children }) {
  return html`<div class="empty"><p><strong>${title}</strong></p><p class="note">${children}</p></div>`;
}

/** Each of `notices` is `{ title, detail }`, or false. */
export function Notices({ notices }) {
  if (!notices.some(Boolean)) return null;
  return html`
    <ul class="notices">
      ${notices.filter(Boolean).map(({ title, detail }) => html`<li><strong>${title}</strong> ${detail}</li>`)}
    </ul>`;
}

/** Each of `figures` is `[label, value, note]`, or false. */
export function Figures({ figures }) {
  return html`
    <dl class="figures">
      ${figures.filter(Boolean).map(([label, value, note]) => html`
        <div class="card"><dt>${label}</dt><dd>${value}</dd>${note && html`<dd class="note">${note}</dd>`}</div>`)}
    </dl>`;
}

export function Bar({ share, isMuted, children }) {
  return html`
    <span class="bar ${isMuted ? "muted" : ""}"><span style=${{ "--share": share }} /><span>${children}</span></span>`;
}

export const Tag = ({ children }) => html`<bdi class="tag">${children}</bdi>`;

/** Each of `columns` is `{ label, render, isText, isOptional }`, or false. `isWide` stacks the cells on a phone. */
export function Table({ columns, rows, isWide }) {
  const [first, ...others] = columns.filter(Boolean);
  const getClass = (column) => `${column.isText ? "text" : ""} ${column.isOptional ? "optional" : ""}`;
  return html`
    <table class="data ${isWide ? "stacked" : ""}">
      <thead>
        <tr>${[first, ...others].map((c) => html`<th scope="col" class=${getClass(c)}>${c.label}</th>`)}</tr>
      </thead>
      <tbody>
        ${rows.map((row) => html`
          <tr>
            <th scope="row">${first.render(row)}</th>
            ${others.map((c) => html`<td class=${getClass(c)} data-label=${c.label}>${c.render(row)}</td>`)}
          </tr>`)}
      </tbody>
    </table>`;
}

/** `terms` maps each column label to its meaning. */
export function Glossary({ terms }) {
  const entries = Object.entries(terms).filter(([, meaning]) => meaning);
  return html`<dl class="glossary note">${entries.map(([t, m]) => html`<div><dt>${t}:</dt> <dd>${m}</dd></div>`)}</dl>`;
}

/** Return the `offset` and `limit` of the page whose number is in the URL parameter `name`. */
export function getPageRange(parameters, limit, name = "page") {
  return { offset: (getInteger(parameters, name, 1) - 1) * limit, limit };
}

/** `count` is undefined while loading. The buttons are never removed or disabled then, which would drop the focus. */
export function Pager({ count, range: { offset, limit }, name = "page" }) {
  if (!offset && count <= limit) return null;
  const page = offset / limit + 1;
  const lastPage = Math.max(1, Math.ceil(count / limit));
  const [first, last, total] = [offset + 1, Math.min(offset + limit, count), count].map(formatCount);
  const renderButton = (label, target, isEnabled) => {
    const onClick = () => isEnabled && updateParameters({ [name]: target > 1 ? target : null });
    return html`<button type="button" aria-disabled=${!isEnabled} onClick=${onClick}>${label}</button>`;
  };
  return html`
    <div class="pager">
      <span class="note" aria-live="polite">
        ${offset < count && `${first}–${last} of ${total}`}
      </span>
      ${renderButton("Previous", Math.min(page - 1, lastPage || page), page > 1)}
      ${renderButton("Next", page + 1, page < lastPage)}
    </div>`;
}

function Field({ label, hint, renderControl }) {
  const id = useId();
  return html`
    <div class="field">
      <label for=${id}>${label}</label>
      ${renderControl({ id, "aria-describedby": hint ? `${id}-hint` : null })}
      ${hint && html`<p class="note" id="${id}-hint">${hint}</p>`}
    </div>`;
}

export function Input({ label, hint, onValue, ...attributes }) {
  const onInput = onValue && ((event) => onValue(event.target.value));
  const renderControl = (ids) => html`<input autocomplete="off" onInput=${onInput} ...${ids} ...${attributes} />`;
  return html`<${Field} label=${label} hint=${hint} renderControl=${renderControl} />`;
}

/** Each of `options` is a value or `[value, label]`. A `value` from the URL that is not among them is shown too. */
export function Select({ label, hint, options, value, onValue }) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  const selected = String(value ?? "");
  if (!pairs.some(([key]) => String(key) === selected)) pairs.push([selected, selected]);
  const renderControl = (ids) => html`
    <select value=${selected} onChange=${(event) => onValue(event.target.value)} ...${ids}>
      ${pairs.map(([key, text]) => html`<option key=${key} value=${key}>${text}</option>`)}
    </select>`;
  return html`<${Field} label=${label} hint=${hint} renderControl=${renderControl} />`;
}

/** A `Select` that is bound to the URL parameter `name`. A change also applies `resets`. */
export function ParameterSelect({ parameters, name, resets = { page: null }, ...properties }) {
  const onValue = (value) => updateParameters({ [name]: value, ...resets });
  return html`<${Select} value=${parameters.get(name)} onValue=${onValue} ...${properties} />`;
}

/** For buttons that move under the pointer when clicked, so that a double click does not hit the next one. */
export const ignoreRepeatedClicks = (handler) => (event) => event.detail > 1 || handler(event);

export function downloadFile(name, content, type) {
  const href = URL.createObjectURL(new Blob([content], { type }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
