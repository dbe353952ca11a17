// The experiment view: the newest A/B test with its confidence intervals, and the shadow model.

import { fetchJson } from "./console_api.js";
import {
  createBadge, createCard, createDescriptionList, createElement, createEmptyState, createTable, renderIfChanged, setStyle,
} from "./console_dom.js";
import { formatCount, formatNumber, formatPercent, formatTime } from "./console_format.js";

const HEADINGS = ["Metric", ">Control", ">Treatment", ">Lift", ">95% interval", "", ">p", "Result"];
const TONES = { better: "good", higher: "good", worse: "bad", lower: "bad", invalid: "bad" };

export async function refreshExperimentView(view, { cli_options: cliOptions }) {
  renderIfChanged(view, await fetchJson("v1/experiment"), (response) => [
    createExperimentCard(response, cliOptions),
    createShadowCard(response.shadow, cliOptions),
  ]);
}

const getTone = (result) => TONES[result] ?? "muted";
const formatFraction = (value) => `${(100 * value).toLocaleString("en")}%`;
const formatLift = (value) => (value > 0 ? "+" : "") + formatPercent(value);
const formatPValue = (value) => (value !== null && value < 0.001 ? "< 0.001" : formatNumber(value, 3));

function createExperimentCard({ experiment, report, problem }, cliOptions) {
  if (!experiment) {
    return createCard("A/B test", createEmptyState("No experiment yet.", `ccformer experiment start MODEL --share 10% ${cliOptions}`));
  }
  if (!report) return createCard(`A/B test ${experiment}`, createEmptyState(problem ?? "Computing the report…"));
  const { control, treatment, metrics, stopped, sample_ratio_passed: hasPassed } = report;
  const title = createElement(
    "span.badges",
    `A/B test ${report.name}`,
    stopped ? createBadge("stopped", "muted") : createBadge("running", "good"),
    report.simulated && createBadge("simulated users", "accent"),
  );
  const period = stopped
    ? `${formatTime(report.since)} to ${formatTime(stopped)}`
    : `Since ${formatTime(report.since)}, as of ${formatTime(report.as_of)}. Later traffic appears in the next report.`;
  const sampleRatio = [
    createElement(hasPassed ? "span.good" : "span.bad", hasPassed ? "passed" : "failed"),
    createElement("small", ` p-value ${formatPValue(report.sample_ratio_p_value)}`),
  ];
  const axisLimit = Math.max(0.01, ...metrics.flatMap(({ low, high }) => [-low, high]));
  return createCard(
    title,
    createElement("p.caption", period),
    createElement(`p.banner.${getTone(report.outcome)}`, report.verdict),
    createDescriptionList("statistics", [
      [`Control, ${formatCount(control.users, "user")}`, control.model],
      [`Treatment, ${formatCount(treatment.users, "user")}`, treatment.model],
      ["Planned share", formatFraction(report.share)],
      ["Sample ratio check", sampleRatio],
    ]),
    createTable(HEADINGS, metrics.map((metric) => createMetricRow(metric, axisLimit))),
    report.notes.map((note) => createElement("p.caption", note)),
  );
}

function createMetricRow({ name, unit, control, treatment, lift, low, high, p_value: pValue, result }, axisLimit) {
  const formatValue = (value) => (unit === "share" ? formatPercent(value, 2) : formatNumber(value, 2));
  const getOffset = (value) => 50 + (48 * value) / axisLimit;
  const markers = lift !== null && [
    setStyle(createElement("i"), { left: `${getOffset(low)}%`, right: `${100 - getOffset(high)}%` }),
    setStyle(createElement("b"), { left: `${getOffset(lift)}%` }),
  ];
  const tone = getTone(result);
  return [
    name,
    formatValue(control),
    formatValue(treatment),
    createElement(`strong.${tone}`, formatLift(lift)),
    lift === null ? "–" : `${formatLift(low)} to ${formatLift(high)}`,
    createElement(`div.interval.${tone}`, markers),
    formatPValue(pValue),
    createElement(`span.${tone}`, result),
  ];
}

function createShadowCard(shadow, cliOptions) {
  if (!shadow) {
    return createCard("Shadow", createEmptyState("No shadow model.", `ccformer experiment start MODEL --shadow ${cliOptions}`));
  }
  return createCard(
    `Shadow ${shadow.model}, on ${formatFraction(shadow.share)} of users`,
    createDescriptionList("statistics", [
      ["Scored", formatNumber(shadow.scored)],
      ["Dropped under load", formatNumber(shadow.dropped)],
      ["Failed", formatNumber(shadow.failed)],
      ["p50 ms", formatNumber(shadow.p50_ms, 1)],
      ["p99 ms", formatNumber(shadow.p99_ms, 1)],
      ["Same first item", formatPercent(shadow.same_first)],
      ["Top 10 overlap", formatPercent(shadow.top_overlap)],
      ["Pairs in the same order", formatPercent(shadow.same_pairs)],
    ]),
  );
}
