// API requests to the SM, and the session token that authorises them.

const TOKEN_STORAGE_KEY = "ibweave-token";
const REQUEST_TIMEOUT_MS = 10_000; // so that a hung SM is not mistaken for an idle one

/** An error response from the SM. Any other error means that there was no response. */
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function sendRequest(url, options = {}) {
  const token = localStorage.getItem(TOKEN_STORAGE_KEY);
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(`v1/${url}`, { ...options, headers, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
  const responseBody = await response.json();
  if (!response.ok) throw new ApiError(response.status, responseBody.error);
  return responseBody;
}

export const getJson = (path, query = {}) => sendRequest(`${path}?${new URLSearchParams(query)}`);

export const postJson = (path, body) => sendRequest(path, { method: "POST", body: JSON.stringify(body) });

/** Exchanges the ticket in the URL fragment, if there is one, for a session token. */
export async function signIn() {
  const ticket = new URLSearchParams(location.hash.slice(1)).get("ticket");
  if (!ticket) return;
  history.replaceState(null, "", location.pathname);
  localStorage.setItem(TOKEN_STORAGE_KEY, (await postJson("session", { ticket })).token);
}
