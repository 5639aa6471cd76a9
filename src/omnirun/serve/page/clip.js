// The controls that take a clip of audio from a file or the microphone, for a new voice or a spoken question.

import {fromTemplate} from "./dom.js";
import {LONGEST_S, startRecording} from "./microphone.js";
import {pauseAll} from "./player.js";
import {reporting} from "./problems.js";

export class ClipPicker {
  #element = fromTemplate("clip-template");
  #clip = null;
  #stopRecording = null; // set while the microphone is on
  #busy = null; // a promise, while the microphone is starting or stopping
  #timer;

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
  }

  /** Returns the clip, a Blob, or null if there is none. A recording that is under way is ended first. */
  async get() {
    await this.#busy;
    if (this.#stopRecording) await this.#toggle();
    return this.#clip;
  }

  set(clip) {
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
    this.#busy = reporting(this.#part(".problem"), () => this.#stopRecording ? this.#stop() : this.#start());
    await this.#busy;
    this.#busy = null;
  }

  async #start() {
    pauseAll();
    this.#stopRecording = await startRecording();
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
    const stopRecording = this.#stopRecording;
    this.#stopRecording = null;
    clearInterval(this.#timer);
    this.#part(".record").textContent = "Record";
    this.#part(".record").classList.remove("recording");
    this.set(await stopRecording());
  }
}

export function toDataUrl(clip) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.addEventListener("load", () => resolve(reader.result));
    reader.addEventListener("error", () => reject(new Error("The file could not be read. Choose it again.")));
    reader.readAsDataURL(clip);
  });
}
