// HTTP requests. Paths are relative, so the console also works under a reverse proxy's prefix.

const STORAGE_KEY = "ccformer-api-key";
const TIMEOUT_MS = 30_000;

export const apiKey = {
  get: () => sessionStorage.getItem(STORAGE_KEY),
  set: (key) => sessionStorage.setItem(STORAGE_KEY, key),
  clear: () => sessionStorage.removeItem(STORAGE_KEY),
};

export class AuthenticationError extends Error {}

/** Sends a GET, or a POST if `body` is given. Throws on an error status. */
export async function sendRequest(path, body) {
  // A header value is a byte string, and the server decodes the key as UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(apiKey.get() ?? ""));
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) },
    body: JSON.stringify(body),
    cache: "no-store",
    signal: AbortSignal.timeout(TIMEOUT_MS),
  }).catch(() => Promise.reject(new Error("The server is unreachable.")));
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  const message = error?.message ?? `The server returned status ${response.status}.`;
  if (response.status === 401 || (response.status === 403 && key)) throw new AuthenticationError(message);
  throw new Error(error?.field ? `${error.field}: ${message}` : message);
}

export const fetchJson = async (path, body) => (await sendRequest(path, body)).json();
