// The model's card, and the settings beside the views. An empty setting is not sent, so the server's default holds.

import {byId} from "./dom.js";
import {SAMPLE_RATE} from "./wav.js";

/** The model's entry in /v1/models, which is filled in on connecting. */
export const card = {};

/** Whether a message is sent as a plain text to continue, which is all that a model without a template can take. */
export const continuesText = () => !card.has_chat_template || byId("raw").value === "raw";

/** Shows the controls that apply to this model and this view. `data-needs` lists the flags that one depends on. */
export function showSettings(view) {
  const flags = {...card, continues_text: continuesText(), sends_chat: !continuesText()};
  for (const element of document.querySelectorAll("[data-needs], [data-view]")) {
    const {needs, view: ownView = view} = element.dataset;
    const applies = ownView === view && (!needs || needs.split(" ").every(need => flags[need]));
    element.hidden = !applies;
    // A disabled field is left out of validation, which could not point at a hidden one.
    if (element.control) element.control.disabled = !applies;
  }
  byId("settings").hidden = false;
}

/** Returns whether the settings are valid. If they are not, the browser points at the one to change. */
export const checkSettings = () => byId("settings-form").reportValidity();

export function setting(id) {
  const field = byId(id);
  if (field.disabled || !field.value) return undefined;
  return field.type === "number" ? field.valueAsNumber : field.value;
}

/** Returns the fields that the speech route and a chat's `audio` share. */
export function speechFields() {
  return {
    voice: setting("voice"),
    instructions: setting("instructions"),
    speed: setting("speed"),
    seed: setting("seed"),
    sample_rate: SAMPLE_RATE,
  };
}
