// Item rows: the history list, a ranked list, and the inspector of the selected item.

import { createBadge, createBar, createButton, createElement, createEmptyState } from "./console_dom.js";
import { formatAge, formatCount, formatNumber, formatSigned, formatTime } from "./console_format.js";

const ANIMATION = { duration: 500, easing: "ease-in-out" };

export const describeUser = (userId) => userId ?? "an anonymous user";

function createLabel({ item_id: itemId, title, details }, badges = []) {
  const subtitle = [title && itemId, details].filter(Boolean).join(" · ");
  const label = createElement("span.label", createElement("bdi", title || itemId), createElement("small", badges, subtitle));
  label.title = `${title || itemId}\n${subtitle}`;
  return label;
}

export function renderHistory(card, userId, history, showsImpressions) {
  const rows = history.events
    .filter((event) => event.actions.length || showsImpressions)
    .map((event) => {
      const time = Object.assign(createElement("time", formatAge(event.timestamp)), { title: formatTime(event.timestamp) });
      return createElement("li.item", createLabel(event, event.actions.map((action) => createBadge(action, "accent"))), time);
    });
  let emptyText = history.events.length ? "All recent events are impressions." : "No events yet.";
  if (history.erased) emptyText = "This user was erased. New events are dropped.";
  card.querySelector("h2").textContent = userId ? `History of ${userId}` : "History";
  const truncation = history.is_truncated && `newest ${formatCount(history.events.length, "event")}`;
  card.querySelector(".caption").textContent = [history.details, truncation].filter(Boolean).join("\n");
  card.querySelector("ol").replaceChildren(...(rows.length ? rows : [createEmptyState(emptyText, "", "li")]));
}

function describeRanking({ model, body, response }) {
  const terms = Object.entries(body.weights ?? {}).map(([task, weight]) => `${weight} × ${task}`);
  const itemCount = response.items.length;
  const count = body.candidates && itemCount < body.candidates.length
    ? `top ${formatNumber(itemCount)} of ${formatCount(body.candidates.length, "candidate")}`
    : formatCount(itemCount, "item");
  const order = terms.join(" + ") || (body.candidates ? model.tasks[0] : "model and retrieval scores");
  const related = body.related_to ? ` related to ${body.related_to.join(", ")}` : "";
  return `${count}${related}, by ${order}\n${response.version} · ${formatCount(response.history_length, "event")} read`;
}

/** `previousItems` is the same list before feedback, or empty. `onSelect` takes an item ID. */
export function renderRanking(card, ranking, previousItems, onSelect) {
  const { items } = ranking.response;
  const maxScore = Math.max(...items.map((item) => item.score));
  const previousIndices = new Map(previousItems.map((item, index) => [item.item_id, index]));
  const movements = items.map((item, index) => (previousIndices.get(item.item_id) ?? index) - index);
  const rows = items.map((item, index) => {
    const movement = movements[index];
    const button = createButton(
      "button.item",
      () => onSelect(item.item_id),
      createElement("span.position", index + 1),
      createLabel(item),
      !item.known && (item.is_stored ? createBadge("new", "muted") : createBadge("unknown ID", "warning")),
      movement > 0 && createElement("span.movement.good", "▲", movement),
      movement < 0 && createElement("span.movement.bad", "▼", -movement),
      createElement("span.score", formatNumber(item.score, 3), createBar(item.score / maxScore)),
    );
    return createElement("li", Object.assign(button, { value: item.item_id, ariaExpanded: false }));
  });
  let emptyText = ranking.body.candidates?.length === 0 ? "Enter some item IDs." : "No item matches this request.";
  if (ranking.isUnsupported) emptyText = "This version has no retrieval index. Select Candidates, or train it again.";
  card.querySelector("h2").textContent = `for ${describeUser(ranking.body.user_id)}`;
  card.querySelector(".caption").textContent = ranking.isUnsupported ? ranking.model.version : describeRanking(ranking);
  card.querySelector("ol").replaceChildren(...(rows.length ? rows : [createEmptyState(emptyText, "", "li")]));
  if (matchMedia("(prefers-reduced-motion)").matches) return;
  rows.forEach((row, index) => {
    const offset = movements[index] * row.offsetHeight;
    if (offset) row.animate({ transform: [`translateY(${offset}px)`, "none"] }, ANIMATION);
  });
}

const createSection = (title, ...children) => createElement("section", createElement("h3", title), ...children);

function createMeasure(labelParts, bar, value) {
  const label = createElement("span", labelParts);
  return createElement("div.measure", Object.assign(label, { title: [...label.children].map((child) => child.textContent).join(" · ") }), bar, createElement("span", value));
}

/** `titles` maps the item IDs of the explanation's events to their titles. */
export function createExplanation({ sources, events, features }, titles) {
  const maxContribution = Math.max(...[...events, ...features].map(({ contribution }) => Math.abs(contribution)));
  const createContribution = (label, note, contribution) =>
    createMeasure(
      [createElement("bdi", label), createElement("small", note)],
      createBar(Math.abs(contribution) / maxContribution, contribution < 0 ? "bad" : "good"),
      formatSigned(contribution, 3),
    );
  const eventRows = events.map(({ item_id: itemId, actions, contribution }) =>
    createContribution(titles.get(itemId) || itemId, actions.join(", ") || "impression", contribution));
  const featureRows = features.map(({ group, name, value, contribution }) =>
    createContribution(`${name} = ${value}`, group, contribution));
  const sourceBadges = sources.map((source) => createBadge(source, "accent"));
  return [
    sources.length > 0 && createSection("Retrieved by", createElement("div.badges", sourceBadges)),
    events.length > 0 && createSection("Effect of past events", eventRows),
    features.length > 0 && createSection("Effect of features", featureRows),
    createElement("small", events.length + features.length
      ? "An effect is the score minus the score without that input."
      : "No event or feature changes this score."),
  ].filter(Boolean);
}

export function createInspector(item, { body }, feedbackButtons, relatedButton) {
  const taskScores = Object.entries(item.scores).map(([task, score]) => {
    const weight = body.weights && createElement("small", `× ${body.weights[task] ?? 0}`);
    return createMeasure([createElement("bdi", task), weight], createBar(score), formatNumber(score, 3));
  });
  const feedbackNote = body.user_id ? `Stores a real event for ${body.user_id}.` : "Enter a user to send feedback.";
  return createElement(
    "div.inspector",
    createSection("Task scores", taskScores),
    createElement("section.explanation", createElement("small", "Loading the explanation…")),
    createSection(
      "Feedback",
      createElement("div.actions", feedbackButtons),
      createElement("div.heading", createElement("small", feedbackNote), relatedButton),
    ),
  );
}
