// A view is "#/screen?parameters". The fragment never reaches a server, so ids stay out of logs.
import { useLayoutEffect, useState } from "preact/hooks";

function parseLocation() {
  const [, screen, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { screen: screen || "overview", parameters: new URLSearchParams(query) };
}

export function useRoute() {
  const [route, setRoute] = useState(parseLocation);
  useLayoutEffect(() => addEventListener("hashchange", () => setRoute(parseLocation())), []);
  return route;
}

/** Return the URL of `screen` with `changes` applied to `base`. An array repeats a parameter; null or "" omits it. */
export function buildUrl(screen, changes = {}, base = "") {
  const parameters = new URLSearchParams(base);
  for (const [name, values] of Object.entries(changes)) {
    parameters.delete(name);
    for (const value of [values].flat()) if (value != null && value !== "") parameters.append(name, value);
  }
  return `#/${screen}${parameters.size ? `?${parameters}` : ""}`;
}

export function buildUpdatedUrl(changes) {
  const { screen, parameters } = parseLocation();
  return buildUrl(screen, changes, parameters);
}

export function navigateTo(url, { replace = false } = {}) {
  if (url === location.hash) return;
  history[replace ? "replaceState" : "pushState"](null, "", url);
  dispatchEvent(new Event("hashchange"));
}

export function updateParameters(changes, options) {
  navigateTo(buildUpdatedUrl(changes), options);
}

/** Return the parameter as a positive integer, or `fallback`. */
export function getInteger(parameters, name, fallback = null) {
  return /^[1-9]\d{0,6}$/.test(parameters.get(name)) ? Number(parameters.get(name)) : fallback;
}
