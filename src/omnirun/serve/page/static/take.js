// A take is the audio of one request, with its controls and its timings. It plays as it arrives.

import {postForEvents} from "./api.js";
import {askBeforeLeaving, fromTemplate, setText} from "./dom.js";
import {Player} from "./player.js";
import {setting, speechFields} from "./settings.js";
import {fromBase64, toWav} from "./wav.js";
import {Waveform} from "./waveform.js";

const REFRESH_MS = 50;

let takesMade = 0;
const unsaved = new Set();
askBeforeLeaving(() => unsaved.size > 0);

/** Yields the events in which the server speaks `input`. */
export function requestSpeech(input, signal) {
  const fields = {...speechFields(), input, markup: setting("markup"), response_format: "pcm", stream_format: "sse"};
  return postForEvents("v1/audio/speech", fields, signal);
}

export class Take {
  element = fromTemplate("take-template");
  player = new Player();
  #waveform = new Waveform(this.#part("canvas"));
  #segments = new Map(); // by start time, because a stream's last event repeats them all
  #fileName = `take-${++takesMade}.wav`;
  #captioned;
  #requestedAt;
  #timer;
  #resizes = new ResizeObserver(() => this.#refresh());
  #listeners = new AbortController();

  /** With `captioned`, it shows the text of the segment that is playing. */
  constructor({captioned}) {
    this.#captioned = captioned;
    this.#part(".play").addEventListener("click", () => this.#toggle());
    this.#part(".save").addEventListener("click", () => this.#save());
    this.#part(".seek").addEventListener("input", event => {
      this.player.seek(event.target.valueAsNumber / 100 * this.player.length);
      this.#refresh();
    });
    const theme = matchMedia("(prefers-color-scheme: dark)");
    theme.addEventListener("change", () => this.#refresh(), {signal: this.#listeners.signal});
    this.#resizes.observe(this.element);
    this.player.play();
    this.#requestedAt = performance.now();
  }

  /** Adds audio, in base64, and the segments that it ends. Either may be missing. */
  append(encoded = "", segments = []) {
    for (const segment of segments) this.#segments.set(segment.start_s, segment);
    const piece = fromBase64(encoded);
    if (!piece.length) return;
    const elapsedMs = performance.now() - this.#requestedAt;
    if (!this.player.length) this.#part(".first").textContent = `First audio ${elapsedMs.toFixed(0)} ms`;
    unsaved.add(this);
    this.player.append(piece);
    this.#waveform.append(piece);
    this.#part(".rtf").textContent = `Real-time factor ${(elapsedMs / 1000 / this.player.length).toFixed(2)}`;
    this.#refresh();
  }

  /** Marks the audio as complete, and returns the warnings about its playback. */
  finish() {
    this.player.complete = true;
    this.#part(".save").disabled = false;
    this.#refresh();
    const {underruns} = this.player;
    if (!underruns) return [];
    const times = underruns === 1 ? "once" : `${underruns} times`;
    return [`Playback waited for the server ${times}. A replay and the saved file do not have those gaps.`];
  }

  remove() {
    unsaved.delete(this);
    this.player.pause();
    this.#resizes.disconnect();
    this.#listeners.abort();
    this.element.remove();
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }

  #toggle() {
    if (this.player.playing) this.player.pause();
    else this.player.play();
    this.#refresh();
  }

  #save() {
    const link = document.createElement("a");
    link.href = URL.createObjectURL(toWav(this.player.pieces));
    link.download = this.#fileName;
    link.click();
    URL.revokeObjectURL(link.href);
    unsaved.delete(this);
  }

  /** Shows the player's state, and goes on doing so for as long as it plays. */
  #refresh() {
    const {player} = this;
    if (player.complete && player.position >= player.length) player.pause();
    const {position, length, playing} = player;
    const played = length ? position / length : 0;
    this.#waveform.draw(played);
    this.#part(".seek").value = played * 100;
    this.#part(".seek").ariaValueText = `${position.toFixed(1)} of ${length.toFixed(1)} seconds`;
    this.#part(".play").ariaLabel = playing ? "Pause" : "Play";
    setText(this.#part(".length"), length ? `${length.toFixed(2)} s` : "");
    setText(this.#part(".state"), this.#state());
    const heard = [...this.#segments.values()].find(({start_s, end_s}) => start_s <= position && position < end_s);
    const showsCaption = this.#captioned && playing && heard && this.#segments.size > 1;
    setText(this.#part(".caption"), showsCaption ? heard.text : "");
    clearTimeout(this.#timer);
    if (playing) this.#timer = setTimeout(() => this.#refresh(), REFRESH_MS);
  }

  #state() {
    if (this.player.complete) return "";
    if (!this.player.length) return "Waiting for audio…";
    return this.player.buffering ? "Buffering…" : "Generating…";
  }
}
