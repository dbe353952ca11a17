// The traffic view: request rate and latency by version, from successive Prometheus scrapes.

import { sendRequest } from "./console_api.js";
import { createBar, createCard, createElement, createEmptyState, createTable, setStyle } from "./console_dom.js";
import { formatCount, formatNumber } from "./console_format.js";

const CHART_SECONDS = 120;
const WINDOW_SECONDS = 10;
const REPLICA_EXPIRY_SECONDS = 30;
const HEADINGS = ["Version", ">Per second", ">Peak per second", ">p50 ms", ">p99 ms", ">Answered"];

/** Recent scrapes of each replica, oldest first. Behind a proxy, any replica may answer. */
const scrapesByReplica = new Map();
const peakRates = new Map();
let chartPoints = [];

export async function refreshTrafficView(view) {
  const scrape = parseScrape(await (await sendRequest("v1/console/metrics")).text());
  addScrape(scrape);
  const latestScrapes = [...scrapesByReplica.values()].map((scrapes) => scrapes.at(-1));
  const keys = [...new Set(latestScrapes.flatMap((latest) => [...latest.histograms.keys()]))].sort();
  const summaries = new Map(keys.map((key) => [key, summarizeVersion(key)]));
  chartPoints = [...chartPoints.filter(({ time }) => time > scrape.time - CHART_SECONDS), { time: scrape.time, summaries }];

  const rows = keys.map((key, index) => {
    const { rate, histogram } = summaries.get(key);
    if (rate >= (peakRates.get(key) ?? 0)) peakRates.set(key, rate);
    const values = [rate, peakRates.get(key), computeQuantile(histogram, 0.5), computeQuantile(histogram, 0.99)];
    const label = [setStyle(createElement("span", "● "), { color: getColor(index) }), key];
    return [label, ...values.map((value) => formatNumber(value, 1)), formatNumber(histogram.at(-1).count)];
  });
  const samples = latestScrapes.flatMap((latest) => latest.samples);
  view.replaceChildren(
    createElement(
      "div.columns",
      createCard("Rankings per second", createChart(keys, "rate")),
      createCard(`p99 latency over ${WINDOW_SECONDS} s, ms`, createChart(keys, "recentP99")),
    ),
    createCard(
      "By version",
      rows.length ? createTable(HEADINGS, rows) : createEmptyState("No ranking has been answered yet."),
      createElement(
        "p.caption",
        `Totals of ${formatCount(latestScrapes.length, "replica")} that answered this page. `,
        "Latency is measured in the server, since it started. The peak is since this page was opened. ",
        `Rejected under load: ${formatNumber(sumSamples(samples, "ccformer_shed_total", ({ queue }) => queue === "rank"))}.`,
      ),
    ),
    ...(keys.length ? [createComparison(keys, samples)] : []),
  );
}

function parseScrape(text) {
  const samples = [...text.matchAll(/^(\w+)(?:\{(.*)\})? (\S+)$/gm)].map(([, name, labels = "", value]) => ({
    name,
    labels: Object.fromEntries([...labels.matchAll(/(\w+)="((?:[^"\\]|\\.)*)"/g)].map((match) => match.slice(1))),
    value: Number(value),
  }));
  const buckets = samples.filter(({ name, labels }) => name === "ccformer_version_request_seconds_bucket" && labels.model);
  const histograms = new Map();
  for (const [key, group] of Map.groupBy(buckets, ({ labels }) => `${labels.model}@${labels.version}`)) {
    histograms.set(key, group.map(({ labels, value }) => ({ ms: 1000 * Number(labels.le), count: value })));
  }
  const replicaId = sumSamples(samples, "process_start_time_seconds");
  return { time: performance.now() / 1000, replicaId, samples, histograms };
}

const sumSamples = (samples, name, matches = () => true) =>
  samples.reduce((sum, sample) => sum + (sample.name === name && matches(sample.labels) ? sample.value : 0), 0);

function addScrape(scrape) {
  for (const [replicaId, scrapes] of scrapesByReplica) {
    if (scrapes.at(-1).time < scrape.time - REPLICA_EXPIRY_SECONDS) scrapesByReplica.delete(replicaId);
  }
  const earlierScrapes = (scrapesByReplica.get(scrape.replicaId) ?? []).filter(
    ({ time }, index, scrapes) => time >= scrape.time - WINDOW_SECONDS || index === scrapes.length - 1,
  );
  scrapesByReplica.set(scrape.replicaId, [...earlierScrapes, scrape]);
}

/** Adds `sign` times `other` to a cumulative histogram. Either may be empty. */
const addHistogram = (histogram, other = [], sign = 1) =>
  (histogram.length ? histogram : other).map(({ ms }, index) => ({
    ms,
    count: (histogram[index]?.count ?? 0) + sign * (other[index]?.count ?? 0),
  }));

/** Sums one version's histograms and rates over the replicas. */
function summarizeVersion(key) {
  let [histogram, recentHistogram, rate] = [[], [], undefined];
  for (const scrapes of scrapesByReplica.values()) {
    const [oldest, previous, latest] = [scrapes[0], scrapes.at(-2), scrapes.at(-1)];
    if (!latest.histograms.has(key)) continue;
    const getIncrease = (earlier) => addHistogram(latest.histograms.get(key), earlier.histograms.get(key), -1);
    histogram = addHistogram(histogram, latest.histograms.get(key));
    recentHistogram = addHistogram(recentHistogram, getIncrease(oldest));
    if (previous) rate = (rate ?? 0) + Math.max(0, getIncrease(previous).at(-1).count) / (latest.time - previous.time);
  }
  return { histogram, rate, recentP99: computeQuantile(recentHistogram, 0.99) };
}

/** Interpolates within a cumulative bucket, as Prometheus does. The last bucket is unbounded. */
function computeQuantile(histogram, quantile) {
  const rank = quantile * histogram.at(-1)?.count;
  if (!(rank > 0)) return undefined;
  const index = histogram.findIndex(({ count }) => count >= rank);
  const [lower, upper] = [histogram[index - 1] ?? { ms: 0, count: 0 }, histogram[index]];
  if (!Number.isFinite(upper.ms)) return lower.ms;
  return lower.ms + ((upper.ms - lower.ms) * (rank - lower.count)) / (upper.count - lower.count);
}

const getColor = (index) => `var(--series-${index % 4})`;

/** Throughput per second of processing, which compares models that were loaded at different times. */
function createComparison(keys, samples) {
  const keyModels = keys.map((key) => key.split("@")[0]);
  const throughputs = [...new Set(keyModels)].map((model) => {
    const count = sumSamples(samples, "ccformer_version_request_seconds_count", (labels) => labels.model === model);
    const seconds = sumSamples(samples, "ccformer_stage_seconds_sum", (labels) => labels.model === model && labels.stage !== "queue");
    return [model, count / seconds];
  });
  const maxThroughput = Math.max(...throughputs.map(([, throughput]) => throughput).filter(Number.isFinite));
  const cells = throughputs.map(([model, throughput]) => [
    createElement("strong", model),
    setStyle(createBar(throughput / maxThroughput), { color: getColor(keyModels.indexOf(model)) }),
    createElement("span.number", formatNumber(throughput)),
  ]);
  return createCard(
    "Rankings per second of processing time",
    createElement("div.comparison", cells),
    createElement("p.caption", "By model, since the server started, without queueing and HTTP. Comparable when the models get the same requests, as in ccformer loadtest."),
  );
}

function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function createChart(keys, statistic) {
  const series = keys.map((key) =>
    chartPoints.map(({ time, summaries }) => [time, summaries.get(key)?.[statistic]]).filter(([, value]) => value >= 0),
  );
  const maxValue = Math.max(1, ...series.flat().map(([, value]) => value));
  const magnitude = 10 ** Math.floor(Math.log10(maxValue));
  const axisLimit = Math.ceil(maxValue / magnitude) * magnitude;
  const getX = (time) => 595 - (535 * (chartPoints.at(-1).time - time)) / CHART_SECONDS;
  const getY = (value) => 180 - (168 * value) / axisLimit;
  const gridLines = [0, axisLimit / 2, axisLimit].flatMap((value) => [
    createSvgElement("line", { x1: 60, x2: 595, y1: getY(value), y2: getY(value) }),
    createSvgElement("text", { x: 53, y: getY(value) + 4, "text-anchor": "end" }, value.toLocaleString("en")),
  ]);
  const lines = series.map((points, index) => {
    const coordinates = points.map(([time, value]) => `${getX(time)},${getY(value)}`).join(" ");
    return setStyle(createSvgElement("polyline", { points: coordinates }), { color: getColor(index) });
  });
  return createSvgElement(
    "svg",
    { class: "chart", viewBox: "0 0 600 204", "aria-hidden": true },
    ...gridLines,
    createSvgElement("text", { x: 60, y: 200 }, `${CHART_SECONDS / 60} minutes ago`),
    createSvgElement("text", { x: 595, y: 200, "text-anchor": "end" }, "now"),
    ...lines,
  );
}
