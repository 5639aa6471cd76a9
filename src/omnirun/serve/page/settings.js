// The model's card, and the settings beside the views. An empty setting is not sent, so the server's default holds.

import {byId} from "./dom.js";
import {SAMPLE_RATE} from "./wav.js";

/** The model's entry in /v1/models, which is filled in on connecting. */
export const card = {};

/** Shows the settings that apply to this model and this view. */
export function showSettings(view) {
  for (const element of byId("settings").querySelectorAll("[data-needs], [data-view]")) {
    const {needs, lacks, view: ownView = view} = element.dataset;
    const applies = ownView === view && (!needs || card[needs]) && !card[lacks];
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
