// Conversions between values and the text that the console displays or reads.

export const formatNumber = (value, digits = 0) =>
  Number.isFinite(value)
    ? value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits })
    : "–";

export const formatSigned = (value, digits) =>
  value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits, signDisplay: "exceptZero" });

export const formatPercent = (value, digits = 1) =>
  Number.isFinite(value) ? `${formatNumber(100 * value, digits)}%` : "–";

export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

export const formatTime = (timestamp) => `${timestamp.slice(0, 10)} ${timestamp.slice(11, 19)} UTC`;

export function formatAge(timestamp) {
  const minutes = (Date.now() - Date.parse(timestamp)) / 60_000;
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${Math.floor(minutes)} min ago`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)} h ago` : timestamp.slice(0, 10);
}

const LIST_TOKEN = /"(?:[^"\\]|\\.)*"|[^,\s][^,\t\r\n]*/g;

function parseJson(text) {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

/** Splits on commas, tabs and line breaks outside double quotes. Also accepts a JSON array. */
export function splitList(text) {
  const content = Array.isArray(parseJson(text)) ? text.trim().slice(1, -1) : text;
  return content.match(LIST_TOKEN) ?? [];
}

/** Trims whitespace. An ID that contains a separator or outer whitespace is a JSON string. */
export function parseId(text) {
  const value = parseJson(text);
  return typeof value === "string" ? value : text.trim();
}

export const parseIds = (text) => splitList(text).map(parseId);

export const formatId = (id) => (/^[\s"[]|\s$|[,\t\r\n]/.test(id) ? JSON.stringify(id) : id);

/** A number or a boolean if `text` is one in JSON, otherwise a string. */
export function parseFeatureValue(text) {
  const value = parseJson(text);
  const isExactNumber = typeof value === "number" && Math.abs(value) <= Number.MAX_SAFE_INTEGER;
  return isExactNumber || typeof value === "boolean" ? value : parseId(text);
}
