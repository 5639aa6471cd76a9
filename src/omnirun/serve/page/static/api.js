// Calls to the server. Paths are relative, so that the page also works behind a proxy that adds a prefix.

const NO_KEY = "This server needs an API key. Enter the value of OMNIRUN_API_KEY that it was started with.";
const WRONG_KEY = "The server refused that key. Enter the value of OMNIRUN_API_KEY that it was started with.";
const GONE = "The server is not answering. Check that omnirun is still running, or start it again.";

let apiKey = "";

/** A failure that the user mends by connecting again. */
export class ConnectionError extends Error {
  constructor(message, {needsKey = false} = {}) {
    super(message);
    this.needsKey = needsKey;
  }
}

/** An error that the server reported. `code` says what kind it is, and an error within a stream has no `status`. */
export class ServerError extends Error {
  constructor({message, code}, status) {
    super(`The server says: ${message}`);
    this.code = code;
    this.status = status;
  }
}

/** Dispatches "answer" whenever the server shows that it is running and accepts the key. */
export const server = new EventTarget();

export function setKey(key) {
  if (/[^ -~]/.test(key)) {
    throw new ConnectionError("That key has a character that a browser cannot send. Check it.", {needsKey: true});
  }
  apiKey = key;
}

/** Returns the response's JSON. `options` are those of `fetch`. */
export async function fetchJson(path, options = {}) {
  const response = await call(path, options);
  return response.json().catch(asGone);
}

/** Posts `fields`, and yields each server-sent event of the answer. An event that reports an error is thrown. */
export async function* postForEvents(path, fields, signal) {
  const headers = {"Content-Type": "application/json"};
  const response = await call(path, {method: "POST", headers, body: JSON.stringify(fields), signal});
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const {done, value} = await reader.read().catch(asGone);
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      signal.throwIfAborted();
      if (!line.startsWith("data: {")) continue;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ServerError(event.error);
      yield event;
    }
  }
}

async function call(path, options) {
  const headers = {...options.headers};
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  const response = await fetch(path, {...options, headers}).catch(asGone);
  if (response.status === 401) throw new ConnectionError(apiKey ? WRONG_KEY : NO_KEY, {needsKey: true});
  if (response.status < 500) server.dispatchEvent(new Event("answer"));
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  if (body?.error?.message) throw new ServerError(body.error, response.status);
  // omnirun's own errors are JSON, so this one is from a proxy.
  if (response.status >= 502) throw new ConnectionError(GONE);
  throw new Error(`A proxy in front of the server refused the request, with status ${response.status}.`);
}

function asGone(error) {
  throw error.name === "AbortError" ? error : new ConnectionError(GONE);
}
