// The rank view: one request answered by two models, beside the user's history.

import { fetchJson } from "./console_api.js";
import { createButton, createElement, createEmptyState, getElement } from "./console_dom.js";
import { addRule, buildRequest, fields, form, getUserId, readQuery, setTasks, updateForm, writeQuery } from "./console_form.js";
import { formatId, parseId } from "./console_format.js";
import { createExplanation, createInspector, describeUser, renderHistory, renderRanking } from "./console_items.js";

const cards = [getElement("left"), getElement("right")];
const getModelSelect = (card) => fields[card.id];

let runAction;
let cliOptions;
let models = [];
let suggestions;
/** The live versions and the URL fragment that the form was last loaded for. */
let loadedState = {};
/** The displayed {query, history, rankings, sentFeedback}. Feedback reads this, never the form. */
let result;
let latestRequestId = 0;
let isLoading = false;
let isSendingFeedback = false;

export function initializeRankView(runAndReportError) {
  runAction = runAndReportError;
  const submitAfter = (update) => (event) => {
    if (event.type === "submit") event.preventDefault();
    runAction(async () => {
      await update?.(event);
      await loadResult();
    });
  };
  form.onsubmit = submitAfter();
  form.oninput = updateStaleness;
  fields.exclude_seen.onchange = submitAfter();
  for (const radio of fields.mode) radio.onchange = submitAfter(applyModeDefaults);
  for (const card of cards) getModelSelect(card).onchange = submitAfter(updateTasks);
  getElement("next-user").onclick = submitAfter(selectNextUser);
  getElement("sample-candidates").onclick = submitAfter(async () => {
    await loadSuggestions();
    fillCandidates();
  });
  for (const type of ["filter", "cap"]) {
    getElement(`add-${type}`).onclick = () => addRule(type).querySelector("[list]").focus();
  }
  getElement("show-impressions").onchange = renderResultHistory;
  updateForm();
}

/** Reloads the result if the live versions or the URL fragment have changed. */
export async function refreshRankView(view, serverInfo) {
  cliOptions = serverInfo.cli_options;
  models = await fetchJson("v1/console/models");
  const versions = JSON.stringify(models);
  const isNewUrl = location.hash !== loadedState.fragment;
  if (view.hidden || (versions === loadedState.versions && !isNewUrl)) return;
  if (!suggestions?.users.length) await loadSuggestions();
  const query = isNewUrl ? new URLSearchParams(location.hash.replace(/^[^?]*/, "")) : readQuery();
  updateModelSelects(query);
  if (isNewUrl) writeQuery(query);
  if (!query.has("mode") && models[0]?.can_recommend === false) {
    fields.mode.value = "candidates";
    applyModeDefaults();
  }
  if (!query.has("user") || (!getUserId(query) && loadedState.versions === "[]")) selectNextUser();
  loadedState = { versions, fragment: location.hash };
  await runAction(() => loadResult({ replacesUrl: true }));
}

async function loadSuggestions() {
  suggestions = await fetchJson("v1/console/suggestions");
  const createOptions = (values) => values.map((value) => new Option("", formatId(value)));
  getElement("users").replaceChildren(...createOptions(suggestions.users));
  getElement("item-features").replaceChildren(...createOptions(suggestions.item_features));
}

function selectNextUser() {
  const { users } = suggestions;
  fields.user.value = formatId(users[(users.indexOf(parseId(fields.user.value)) + 1) % users.length] ?? "");
}

function fillCandidates() {
  fields.candidates.value = suggestions.candidates.map(formatId).join("\n");
}

function applyModeDefaults() {
  fields.exclude_seen.checked = fields.mode.value !== "candidates";
  if (!fields.candidates.value) fillCandidates();
  fields.related.value ||= formatId(suggestions.candidates[0] ?? "");
}

function updateModelSelects(query) {
  const names = models.map((model) => model.name);
  cards.forEach((card, index) => {
    const selectedName = names.includes(query.get(card.id)) ? query.get(card.id) : names[index];
    const select = getModelSelect(card);
    select.replaceChildren(...names.map((name) => new Option(name, name, false, name === selectedName)));
    select.hidden = select.disabled = index >= names.length;
    card.hidden = index > 0 && select.hidden;
  });
  updateTasks();
}

const listSelectedModels = () =>
  cards.slice(0, models.length).flatMap((card) => models.filter((model) => model.name === getModelSelect(card).value));

function updateTasks() {
  setTasks([...new Set(listSelectedModels().flatMap((model) => model.tasks))]);
}

async function loadResult({ replacesUrl = false, isAfterFeedback = false } = {}) {
  const requestId = ++latestRequestId;
  isLoading = true;
  updateStaleness();
  const query = readQuery();
  const userId = getUserId(query);
  saveQueryInUrl(query, replacesUrl);
  try {
    const [history, ...rankings] = await Promise.all([
      userId ? fetchJson(`v1/console/history?${new URLSearchParams({ user_id: userId })}`) : { events: [] },
      ...listSelectedModels().map((model) => fetchRanking(query, model)),
    ]);
    if (requestId !== latestRequestId) return;
    const previous = isAfterFeedback && String(result.query) === String(query) ? result : undefined;
    result = { query, history, rankings, sentFeedback: previous?.sentFeedback ?? new Set() };
    renderResult(previous);
  } catch (error) {
    if (requestId === latestRequestId) throw error;
  } finally {
    if (requestId === latestRequestId) isLoading = false;
    updateStaleness();
  }
}

// The fragment is not sent to the server, so user IDs stay out of proxy logs.
function saveQueryInUrl(query, replacesUrl) {
  const fragment = `#rank?${query}`;
  getElement("rank-link").href = loadedState.fragment = fragment;
  if (fragment === location.hash || getElement("rank-view").hidden) return;
  history[replacesUrl ? "replaceState" : "pushState"](null, "", fragment);
}

const fetchItemDetails = (entries) => fetchJson("v1/console/items", entries.map((entry) => entry.item_id));

async function fetchRanking(query, model) {
  const { route, body } = buildRequest(query, model);
  if (route === "recommend" && !model.can_recommend) return { model, body, response: { items: [] }, isUnsupported: true };
  const response = await fetchJson(`v1/models/${model.name}/${route}`, body);
  const details = await fetchItemDetails(response.items);
  response.items = response.items.map((item, index) => ({ ...item, ...details[index] }));
  return { model, body, response };
}

const isResultStale = () => Boolean(result) && (isLoading || String(result.query) !== String(readQuery()));

function updateStaleness() {
  updateForm();
  const isStale = isResultStale();
  let status = result?.rankings.length ? "Select an item to see why it is there, and to send feedback." : "";
  if (isStale) {
    status = `These results are for ${describeUser(getUserId(result.query))}, from an earlier request. `;
    status += isLoading ? "Loading…" : "Press Rank to update them.";
  }
  getElement("results").classList.toggle("stale", isStale);
  getElement("result-status").textContent = status;
  for (const button of document.querySelectorAll(".feedback")) {
    button.ariaDisabled = isStale || isSendingFeedback || result.sentFeedback.has(button.value);
  }
}

function renderResultHistory() {
  if (result) renderHistory(getElement("history"), getUserId(result.query), result.history, getElement("show-impressions").checked);
}

function renderResult(previous) {
  renderResultHistory();
  result.rankings.forEach((ranking, index) => {
    const card = cards[index];
    const selectedId = previous && card.querySelector("[aria-expanded=true]")?.value;
    const focusedRow = card.querySelector("li:focus-within");
    const focusedIndex = [...card.querySelectorAll("li")].indexOf(focusedRow);
    renderRanking(card, ranking, previous?.rankings[index]?.response.items ?? [], (itemId) => toggleInspector(card, ranking, itemId));
    if (findItemButton(card, selectedId)) toggleInspector(card, ranking, selectedId);
    // The focus follows its item, or stays at the same position if the item has left the list.
    const buttons = [...card.querySelectorAll(".item")];
    if (focusedRow) (findItemButton(card, focusedRow.firstChild.value) ?? buttons[focusedIndex] ?? buttons.at(-1))?.focus();
  });
  if (result.rankings.length) return;
  const hint = createEmptyState("No model is live yet. This page updates when one is.", `ccformer train events.csv ${cliOptions}`, "li");
  cards[0].querySelector("ol").replaceChildren(hint);
}

const findItemButton = (card, itemId) => [...card.querySelectorAll(".item")].find((button) => button.value === itemId);

function toggleInspector(card, ranking, itemId) {
  const button = findItemButton(card, itemId);
  const wasExpanded = button.ariaExpanded === "true";
  card.querySelector(".inspector")?.remove();
  for (const other of card.querySelectorAll(".item")) other.ariaExpanded = other === button && !wasExpanded;
  if (wasExpanded) return;
  const item = ranking.response.items.find((candidate) => candidate.item_id === itemId);
  const actions = ranking.body.user_id ? ranking.model.actions : [];
  const inspector = createInspector(
    item,
    ranking,
    actions.map((action) => createFeedbackButton(ranking, itemId, action)),
    createButton("button.link", () => showRelatedItems(itemId), "Related items"),
  );
  button.after(inspector);
  updateStaleness();
  loadExplanation(inspector.querySelector(".explanation"), ranking, item);
}

/** An explanation costs many rankings, so it is requested only for a selected item. */
async function fetchExplanation({ model, body, response }, item) {
  async function explainWith(route, request) {
    const { items } = await fetchJson(`v1/models/${model.name}/${route}`, { ...request, explain: true });
    return items.find((candidate) => candidate.item_id === item.item_id)?.explanation;
  }
  // Only /recommend names the retrieval sources, but the item may have moved down since.
  const explanation = !body.candidates && (await explainWith("recommend", { ...body, top_k: response.items.indexOf(item) + 1 }));
  return explanation || explainWith("rank", { user_id: body.user_id, weights: body.weights, candidates: [item.item_id] });
}

async function loadExplanation(placeholder, ranking, item) {
  try {
    item.explanation ??= await fetchExplanation(ranking, item);
    const details = await fetchItemDetails(item.explanation.events);
    const titles = new Map(details.map((entry) => [entry.item_id, entry.title]));
    placeholder.replaceWith(...createExplanation(item.explanation, titles));
  } catch (error) {
    placeholder.replaceChildren(createElement("span.bad", `No explanation: ${error.message}`));
  }
}

function showRelatedItems(itemId) {
  fields.mode.value = "related";
  fields.related.value = formatId(itemId);
  applyModeDefaults();
  runAction(loadResult);
}

function createFeedbackButton({ body, response }, itemId, action) {
  const { sentFeedback } = result;
  const feedbackKey = JSON.stringify([itemId, action]);
  const event = { user_id: body.user_id, item_id: itemId, actions: [action], request_id: response.request_id };

  async function sendFeedback() {
    isSendingFeedback = true;
    updateStaleness();
    try {
      await fetchJson("v1/events", { events: [event] });
      sentFeedback.add(feedbackKey);
    } finally {
      isSendingFeedback = false;
      updateStaleness();
    }
    if (!isResultStale()) await loadResult({ isAfterFeedback: true });
  }

  const label = sentFeedback.has(feedbackKey) ? `✓ ${action} sent` : `Send ${action}`;
  return Object.assign(createButton("button.feedback", () => runAction(sendFeedback), label), { value: feedbackKey });
}
