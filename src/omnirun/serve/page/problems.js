// Shows failures: a lost connection in the banner at the top, and any other beside the form that caused it.

import {ConnectionError} from "./api.js";
import {byId} from "./dom.js";

/** Runs `action`, and shows its failure in `element`. Being stopped by the user is not a failure. */
export async function reporting(element, action) {
  element.textContent = "";
  try {
    await action();
  } catch (error) {
    if (error instanceof ConnectionError) askToConnect(error);
    else if (error.name !== "AbortError") element.textContent = error.message;
  }
}

export function askToConnect(error) {
  byId("connection").hidden = false;
  byId("connection-problem").textContent = error.message;
  byId("key-field").hidden = !error.needsKey;
  byId(error.needsKey ? "key" : "connect").focus();
}

/** Returns the warning to leave on an answer that `error` ended early. */
export function cutShort(error) {
  return error.name === "AbortError" ? "Stopped before the end." : "This broke off before the end.";
}
