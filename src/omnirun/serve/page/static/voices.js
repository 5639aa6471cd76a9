// The list of voices, and the form that adds one.

import {fetchJson} from "./api.js";
import {ClipPicker} from "./clip.js";
import {byId} from "./dom.js";
import {clearOnEdit, reporting} from "./problems.js";

const NAME_TAKEN = 409;

const sample = new ClipPicker(byId("sample"));

/** Fills the list from the server, and selects `wanted` if it is there. */
export async function loadVoices(wanted = byId("voice").value) {
  const {voices} = await fetchJson("v1/audio/voices");
  byId("voice").replaceChildren(new Option("Default", ""), ...voices.map(name => new Option(name, name)));
  if (voices.includes(wanted)) byId("voice").value = wanted;
}

/** Returns the name under which the voice was saved, or nothing if the user chose not to replace another. */
async function upload() {
  const clip = await sample.get();
  if (!clip) throw new Error("Record the voice, or choose a file, before you save it.");
  const name = byId("voice-name").value.trim();
  const body = new FormData();
  body.set("name", name);
  body.set("ref_text", byId("voice-text").value);
  body.set("audio_sample", clip);
  const post = () => fetchJson("v1/audio/voices", {method: "POST", body});
  const saved = await post().catch(error => {
    if (error.status !== NAME_TAKEN) throw error;
    if (!confirm(`There is already a voice named ${name}. Replace it?`)) return null;
    body.set("overwrite", "true");
    return post();
  });
  return saved?.voice.name;
}

async function saveVoice() {
  showBusy(true);
  let name;
  try {
    name = await upload();
    if (!name) return;
    await loadVoices(name);
  } finally {
    showBusy(false);
  }
  byId("voice-form").reset();
  sample.set(null);
  byId("voice-status").textContent = `The voice ${name} is saved and selected.`;
}

/** The form is locked while it is being sent, because it is emptied afterwards. */
function showBusy(busy) {
  if (busy) byId("voice-save").focus(); // A field would lose the keyboard's focus on being disabled.
  byId("voice-fields").disabled = busy;
  byId("voice-save").ariaDisabled = String(busy);
  byId("voice-progress").hidden = !busy;
  byId("voice-status").textContent = busy ? "Saving the voice…" : "";
}

clearOnEdit(byId("voice-problem"));
byId("voice-form").addEventListener("submit", event => {
  event.preventDefault();
  if (!byId("voice-fields").disabled) reporting(byId("voice-problem"), saveVoice);
});
