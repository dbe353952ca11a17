// The versions view: each version's state on this replica, its test metrics, and its command.

import { fetchJson } from "./console_api.js";
import {
  createBadge, createCard, createCommand, createDescriptionList, createElement, createEmptyState, createTable, renderIfChanged,
} from "./console_dom.js";
import { formatNumber, formatTime } from "./console_format.js";

const HEADINGS = ["Task", ">AUC", ">GAUC", ">Log loss"];
const STATES = {
  default: ["good", "Answers /v1/rank and /v1/recommend."],
  live: ["accent", "Answers requests that name its model."],
  control: ["accent", "Answers the control group of the running experiment."],
  treatment: ["accent", "Answers the treatment group of the running experiment."],
  shadow: ["accent", "Scores a copy of the traffic. Its scores are not returned."],
  loading: ["warning", "Requested, but not loaded on this replica yet."],
  refused: ["bad", "Failed to load. The previous version keeps serving."],
  unreadable: ["bad", "Its manifest is missing or corrupt."],
};
const METRIC_DEFINITIONS = [
  ["AUC", "The probability that a positive event scores above a negative one. 0.5 is random, and higher is better."],
  ["GAUC", "AUC within each user, averaged over users. It is the closest measure of the order that one user sees."],
  ["Log loss", "The error of the predicted probabilities. Lower is better."],
  ["Test rows", "Each version is measured on the end of its own log, so versions from different logs are not comparable."],
];

export async function refreshVersionsView(view, serverInfo) {
  renderIfChanged(view, await fetchJson("v1/console/versions"), (versions) => {
    if (!versions.length) {
      return [createCard("Versions", createEmptyState("No model yet.", `ccformer train events.csv ${serverInfo.cli_options}`))];
    }
    const stateDefinitions = Object.entries(STATES).map(([state, [tone, text]]) => [createBadge(state, tone), text]);
    return [
      ...[...Map.groupBy(versions, (version) => version.name)].map(([name, group]) => createCard(name, group.map(createVersion))),
      createElement(
        "div.columns",
        createCard("Metrics", createDescriptionList("definitions", METRIC_DEFINITIONS)),
        createCard("States", createDescriptionList("definitions", stateDefinitions)),
      ),
    ];
  });
}

function createVersion({ version, states, error, trained_through: trainedThrough, test, notes, command }) {
  const rows = Object.entries(test ?? {}).map(([task, { auc, gauc, logloss }]) => [
    task,
    ...[auc, gauc, logloss].map((value) => formatNumber(value, 4)),
  ]);
  const badges = states.map((state) => createBadge(state, STATES[state][0]));
  return createElement(
    "div.version",
    createElement(
      "div",
      createElement("span.badges", createElement("strong", version), badges),
      error && createElement("p.bad", error),
      trainedThrough && createElement("small", `Trained through ${formatTime(trainedThrough)}`),
      (notes ?? []).map((note) => createElement("small", note)),
      command && [createElement("small", command.description), createCommand(command.text)],
    ),
    createElement("div", rows.length ? createTable(HEADINGS, rows, "") : createElement("small", "No test metrics.")),
  );
}
