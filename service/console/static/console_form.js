// The request form. Its state is a query string, which is also the URL fragment.

import { createElement, getElement } from "./console_dom.js";
import { formatCount, parseFeatureValue, parseId, parseIds, splitList } from "./console_format.js";

const FEED_LENGTH = 20;
const MAX_LISTED_ITEMS = 100;
const WEIGHT_PREFIX = "weight_";

export const form = getElement("request");
export const fields = form.elements;

/** Filter and cap rows that name no feature are ignored. */
export function readQuery() {
  const entries = [...new FormData(form)].filter(([name, value]) => value || !name.startsWith(WEIGHT_PREFIX));
  return new URLSearchParams(entries);
}

export function writeQuery(query) {
  for (const type of ["filter", "cap"]) {
    getElement(`${type}s`).replaceChildren();
    query.getAll(`${type}_feature`).forEach((_, index) => {
      for (const field of addRule(type).querySelectorAll("[name]")) field.value = query.getAll(field.name)[index] ?? "";
    });
  }
  for (const field of form.querySelectorAll("#user, #related, #candidates, #weights input")) {
    field.value = query.get(field.name) ?? "";
  }
  fields.mode.value = query.get("mode") ?? "feed";
  fields.exclude_seen.checked = query.has("exclude_seen") || !query.has("mode");
}

/** Appends a row of `type` "filter" or "cap". */
export function addRule(type) {
  const row = getElement(`${type}-row`).content.firstElementChild.cloneNode(true);
  row.querySelector("button").onclick = () => {
    row.remove();
    getElement(`add-${type}`).focus();
    form.requestSubmit();
  };
  return getElement(`${type}s`).appendChild(row);
}

export function setTasks(tasks) {
  const inputs = [...form.querySelectorAll("#weights input")];
  const labels = tasks.map((task) => {
    const name = WEIGHT_PREFIX + task;
    const value = inputs.find((input) => input.name === name)?.value ?? "";
    const input = Object.assign(createElement("input"), { type: "number", step: "any", name, value });
    input.placeholder = "–";
    return createElement("label", task, input);
  });
  getElement("weights").replaceChildren(...labels);
  getElement("weight-fields").hidden = !tasks.length;
}

/** Shows the fields of the selected mode. A disabled fieldset is omitted from the query. */
export function updateForm() {
  for (const [id, mode] of [["related-fields", "related"], ["candidate-fields", "candidates"]]) {
    getElement(id).hidden = getElement(id).disabled = fields.mode.value !== mode;
  }
  const itemIds = parseIds(fields.candidates.value);
  const uniqueCount = new Set(itemIds).size;
  const duplicates = uniqueCount < itemIds.length ? `, ${formatCount(itemIds.length - uniqueCount, "duplicate")} ignored` : "";
  getElement("candidate-count").textContent = formatCount(uniqueCount, "candidate") + duplicates;
}

export const getUserId = (query) => parseId(query.get("user")) || undefined;

/** The route and the body with which `model` answers `query`. */
export function buildRequest(query, model) {
  const weights = model.tasks
    .filter((task) => query.has(WEIGHT_PREFIX + task))
    .map((task) => [task, Number(query.get(WEIGHT_PREFIX + task))]);
  const caps = listRules(query, "cap", ["count"]).map(([feature, count]) => [feature, Number(count)]);
  const body = {
    user_id: getUserId(query),
    weights: buildObject(weights),
    filter: buildFilter(query),
    exclude: { seen: query.has("exclude_seen") },
    max_per: buildObject(caps),
  };
  if (query.get("mode") === "candidates") {
    const candidates = [...new Set(parseIds(query.get("candidates")))];
    return { route: "rank", body: { ...body, candidates, top_k: MAX_LISTED_ITEMS } };
  }
  const relatedTo = parseIds(query.get("related") ?? "");
  const relatedFields = relatedTo.length ? { related_to: relatedTo } : {};
  return { route: "recommend", body: { ...body, ...relatedFields, top_k: FEED_LENGTH } };
}

const buildObject = (entries) => (entries.length ? Object.fromEntries(entries) : undefined);

const listRules = (query, type, names) =>
  query
    .getAll(`${type}_feature`)
    .map((feature, index) => [parseId(feature), ...names.map((name) => query.getAll(`${type}_${name}`)[index])])
    .filter(([feature]) => feature);

function buildFilter(query) {
  const conditions = new Map();
  for (const [feature, selectedOperator, text] of listRules(query, "filter", ["operator", "value"])) {
    // Equality is sent as `in`, so that it can be combined with other operators.
    const operator = selectedOperator === "eq" ? "in" : selectedOperator;
    const operands = (selectedOperator.endsWith("in") ? splitList(text) : [text]).map(parseFeatureValue);
    const condition = conditions.get(feature) ?? {};
    if (operator in condition) throw new Error(`Two filters on ${feature} use the operator “${operator}”: combine them.`);
    conditions.set(feature, { ...condition, [operator]: operator.endsWith("in") ? operands : operands[0] });
  }
  return buildObject([...conditions]);
}
