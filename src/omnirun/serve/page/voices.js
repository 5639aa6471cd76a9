// The list of voices, and the form that adds one.

import {fetchJson} from "./api.js";
import {ClipPicker} from "./clip.js";
import {byId} from "./dom.js";
import {reporting} from "./problems.js";

const sample = new ClipPicker(byId("sample"));
let names = [];

/** Fills the list from the server, and selects `wanted` if it is there. */
export async function loadVoices(wanted = byId("voice").value) {
  const listing = await fetchJson("v1/audio/voices");
  names = listing.voices;
  byId("voice").replaceChildren(new Option("Default", ""), ...names.map(name => new Option(name, name)));
  if (names.includes(wanted)) byId("voice").value = wanted;
}

async function saveVoice() {
  byId("voice-status").textContent = "";
  const clip = await sample.get();
  if (!clip) throw new Error("Record the voice, or choose a file, before you save it.");
  const name = byId("voice-name").value.trim();
  await loadVoices(); // Someone else may have added a voice of this name since the page was loaded.
  const taken = names.some(other => other.localeCompare(name, "en", {sensitivity: "accent"}) === 0);
  if (taken && !confirm(`There is already a voice named ${name}. Replace it?`)) return;

  const body = new FormData();
  body.set("name", name);
  body.set("ref_text", byId("voice-text").value);
  body.set("audio_sample", clip);
  const {voice} = await fetchJson("v1/audio/voices", {method: "POST", body});
  await loadVoices(voice.name);
  byId("voice-form").reset();
  sample.set(null);
  byId("voice-status").textContent = `The voice ${voice.name} is saved and selected.`;
}

byId("voice-form").addEventListener("submit", event => {
  event.preventDefault();
  reporting(byId("voice-problem"), saveVoice);
});
