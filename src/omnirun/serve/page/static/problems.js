// Shows failures: a lost connection in the banner at the top, and any other beside the form that caused it.

import {ConnectionError} from "./api.js";
import {byId} from "./dom.js";

/** Runs `action`, and shows its failure in `element`. Being stopped by the user is not a failure. */
export async function reporting(element, action) {
  element.textContent = "";
  try {
    await action();
  } catch (error) {
    if (error instanceof ConnectionError) {
      askToConnect(error);
    } else if (error.name !== "AbortError") {
      element.textContent = error.message;
      element.scrollIntoView({block: "nearest"});
    }
  }
}

/** Clears the failure in `element` when the user edits the form around it, or a setting. */
export function clearOnEdit(element) {
  for (const form of [element.closest("form"), byId("settings-form")]) {
    form.addEventListener("input", () => element.replaceChildren());
  }
}

/** Shows the banner. It leaves the focus alone, since the user may be typing. */
export function askToConnect(error) {
  byId("connection").hidden = false;
  byId("connection-problem").textContent = error.message;
  byId("key-field").hidden = !error.needsKey;
}

/** Returns the warning to leave on an answer that `error` ended early. */
export function cutShort(error) {
  return error.name === "AbortError" ? "Stopped before the end." : "This broke off before the end.";
}
