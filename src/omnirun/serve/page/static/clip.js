// The controls that take a clip of audio from a file or the microphone, for a new voice or a spoken question.

import {askBeforeLeaving, fromTemplate} from "./dom.js";
import {LONGEST_S, startRecording} from "./microphone.js";
import {pauseAll} from "./player.js";
import {reporting} from "./problems.js";

export class ClipPicker {
  #element = fromTemplate("clip-template");
  #clip = null;
  #stopRecording = null; // set while the microphone is on
  #busy = null; // a promise, while the microphone is starting or stopping
  #timer;
  #timesSet = 0; // A recording counts only if the clip has not been set since it was asked for.

  constructor(parent) {
    const input = this.#part("input");
    this.#part(".record").addEventListener("click", () => this.#toggle());
    this.#part(".choose").addEventListener("click", () => input.click());
    input.addEventListener("change", () => {
      if (input.files.length) this.set(input.files[0]);
      input.value = ""; // so that the same file can be chosen again
    });
    this.#part(".remove").addEventListener("click", () => {
      this.set(null);
      this.#part(".record").focus();
    });
    parent.append(this.#element);
    askBeforeLeaving(() => !this.isEmpty);
  }

  get isEmpty() {
    return !(this.#clip || this.#stopRecording);
  }

  /** Returns the clip, a Blob, or null if there is none. A recording that is under way is ended first. */
  async get() {
    await this.#busy;
    if (this.#stopRecording) await this.#toggle();
    return this.#clip;
  }

  /** Replaces the clip, and discards a recording that is under way. */
  set(clip) {
    this.#timesSet += 1;
    this.#busy = null;
    if (this.#stopRecording) discard(this.#endRecording());
    this.#clip = clip;
    const audio = this.#part("audio");
    audio.pause();
    URL.revokeObjectURL(audio.src);
    if (clip) audio.src = URL.createObjectURL(clip);
    this.#part(".chosen").hidden = !clip;
    this.#part(".problem").textContent = "";
  }

  #part(selector) {
    return this.#element.querySelector(selector);
  }

  async #toggle() {
    if (this.#busy) return;
    const busy = reporting(this.#part(".problem"), () => this.#stopRecording ? this.#stop() : this.#start());
    this.#busy = busy;
    await busy;
    if (this.#busy === busy) this.#busy = null;
  }

  async #start() {
    pauseAll();
    const timesSet = this.#timesSet;
    const stopRecording = await startRecording();
    if (timesSet !== this.#timesSet) return discard(stopRecording());
    this.#stopRecording = stopRecording;
    this.#part("audio").pause();
    this.#part(".chosen").hidden = true;
    const startedAt = performance.now();
    const showTime = () => {
      const seconds = Math.floor((performance.now() - startedAt) / 1000);
      this.#part(".record").textContent = `Finish (${seconds} of ${LONGEST_S} s)`;
      if (seconds >= LONGEST_S) this.#toggle();
    };
    showTime();
    this.#timer = setInterval(showTime, 250);
    this.#part(".record").classList.add("recording");
  }

  async #stop() {
    const timesSet = this.#timesSet;
    const recording = await this.#endRecording();
    if (timesSet === this.#timesSet) this.set(recording);
  }

  /** Turns the microphone off, and returns a promise of the recording. */
  #endRecording() {
    const stopRecording = this.#stopRecording;
    this.#stopRecording = null;
    clearInterval(this.#timer);
    this.#part(".record").textContent = "Record";
    this.#part(".record").classList.remove("recording");
    this.#part(".chosen").hidden = !this.#clip;
    return stopRecording();
  }
}

/** Nobody needs to hear that an unwanted recording was too short to decode. */
function discard(recording) {
  recording.catch(() => {});
}

export function toDataUrl(clip) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.addEventListener("load", () => resolve(reader.result));
    reader.addEventListener("error", () => reject(new Error("The file could not be read. Choose it again.")));
    reader.readAsDataURL(clip);
  });
}
