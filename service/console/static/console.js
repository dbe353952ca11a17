// Entry point: selects the view from the URL fragment, polls it, and displays errors.

import { apiKey, AuthenticationError, fetchJson } from "./console_api.js";
import { getElement } from "./console_dom.js";
import { refreshExperimentView } from "./console_experiment.js";
import { initializeRankView, refreshRankView } from "./console_rank.js";
import { refreshTrafficView } from "./console_traffic.js";
import { refreshVersionsView } from "./console_versions.js";

const VIEWS = new Map([
  ["rank", { refresh: refreshRankView, intervalSeconds: 2 }],
  ["traffic", { refresh: refreshTrafficView, intervalSeconds: 1 }],
  ["versions", { refresh: refreshVersionsView, intervalSeconds: 2 }],
  ["experiment", { refresh: refreshExperimentView, intervalSeconds: 2 }],
]);

// Kept apart, so that a successful poll does not clear the error of a user's action.
const errorMessages = { action: "", poll: "" };
let serverInfo;
let pollTimer;
let navigationCount = 0;

/** `name` is a view, or the element ID of a dialog. */
function showPanel(name) {
  for (const view of VIEWS.keys()) {
    getElement(`${view}-view`).hidden = view !== name;
    getElement(`${view}-link`).ariaCurrent = view === name;
  }
  for (const dialog of ["sign-in", "no-api-key"]) getElement(dialog).hidden = dialog !== name;
  getElement("clear-key").hidden = !VIEWS.has(name) || !apiKey.get();
}

function setError(source, message) {
  errorMessages[source] = message;
  const banner = getElement("error");
  const text = errorMessages.action || errorMessages.poll;
  // A screen reader announces every assignment, even of the same text.
  if (banner.textContent !== text) Object.assign(banner, { textContent: text, hidden: !text });
}

async function requestApiKey() {
  const { has_api_key: hasApiKey } = await fetchJson("console/config");
  showPanel(hasApiKey ? "sign-in" : "no-api-key");
  getElement("key").focus();
  return hasApiKey && apiKey.get() ? "That is not this server’s --api-key." : "";
}

async function runAndReportError(source, task) {
  try {
    await task();
    setError(source, "");
  } catch (error) {
    const isUnauthorized = error instanceof AuthenticationError;
    setError(source, isUnauthorized ? await requestApiKey().catch(String) : error.message);
  }
}

async function navigate() {
  const requestedName = location.hash.slice(1).split("?")[0];
  const name = VIEWS.has(requestedName) ? requestedName : "rank";
  const { refresh, intervalSeconds } = VIEWS.get(name);
  const view = getElement(`${name}-view`);
  const navigationId = ++navigationCount;

  async function refreshView() {
    serverInfo ??= await fetchJson("v1/console/server");
    getElement("simulated").hidden = !serverInfo.simulated;
    await refresh(view, serverInfo);
  }

  async function poll() {
    if (!document.hidden) await runAndReportError("poll", refreshView);
    if (navigationId === navigationCount && !view.hidden) pollTimer = setTimeout(poll, 1000 * intervalSeconds);
  }

  clearTimeout(pollTimer);
  setError("action", "");
  showPanel(name);
  await poll();
}

getElement("sign-in").onsubmit = (event) => {
  event.preventDefault();
  apiKey.set(getElement("key").value.trim());
  getElement("key").value = "";
  navigate();
};
getElement("clear-key").onclick = () => {
  apiKey.clear();
  location.reload();
};
initializeRankView((task) => runAndReportError("action", task));
addEventListener("hashchange", navigate);
navigate();
