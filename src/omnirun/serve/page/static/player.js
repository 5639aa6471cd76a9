// Plays audio that may still be arriving. Positions and lengths are in seconds.

import {FULL_SCALE, SAMPLE_RATE} from "./wav.js";

const FIRST_LEAD_S = 0.3; // A stream's first pieces are short, so playing them at once would soon run out.
const LONGEST_LEAD_S = 2.4;
const SCHEDULING_LEAD_S = 0.05;

let context = null;
let current = null; // Only one player sounds at a time.

/** Dispatches "change" whenever a player starts or pauses. */
export const playback = new EventTarget();

export const isPlaying = () => current !== null;

export function pauseAll() {
  current?.pause();
}

export class Player {
  pieces = [];
  complete = false; // whether the last piece has come
  underruns = 0; // how often playback has run out of audio and had to wait
  #samples = 0;
  #sources = [];
  #from = 0; // the position at which playback last started or paused
  #startTime = 0; // the context's time at which `#from` sounds

  get playing() {
    return current === this;
  }

  get length() {
    return this.#samples / SAMPLE_RATE;
  }

  get position() {
    if (!this.playing) return this.#from;
    const elapsed = Math.max(context.currentTime - this.#startTime, 0);
    return Math.min(this.#from + elapsed, this.length);
  }

  /** Whether it is silent for want of audio. */
  get buffering() {
    if (!this.playing || this.complete) return false;
    return this.position >= this.length || (this.underruns > 0 && context.currentTime < this.#startTime);
  }

  append(piece) {
    const start = this.length;
    if (this.playing && this.position >= start) {
      if (start > 0) this.underruns += 1;
      // The wait doubles after each underrun, since a few long gaps are easier to listen to than many short ones.
      const lead = Math.min(FIRST_LEAD_S * 2 ** this.underruns, LONGEST_LEAD_S);
      this.#from = start;
      this.#startTime = context.currentTime + lead;
    }
    this.pieces.push(piece);
    this.#samples += piece.length;
    if (this.playing) this.#schedule(piece, start);
  }

  /** Call this first from a click or a key press, because a browser allows no sound before one. */
  play() {
    pauseAll();
    context ??= new AudioContext({sampleRate: SAMPLE_RATE});
    context.resume();
    current = this;
    if (this.complete && this.#from >= this.length) this.#from = 0;
    this.#startTime = context.currentTime + SCHEDULING_LEAD_S;
    let samples = 0;
    for (const piece of this.pieces) {
      this.#schedule(piece, samples / SAMPLE_RATE);
      samples += piece.length;
    }
    playback.dispatchEvent(new Event("change"));
  }

  pause() {
    if (!this.playing) return;
    this.#from = this.position;
    current = null;
    for (const source of this.#sources) source.stop();
    this.#sources = [];
    playback.dispatchEvent(new Event("change"));
  }

  seek(position) {
    const wasPlaying = this.playing;
    this.pause();
    this.#from = Math.round(position * SAMPLE_RATE) / SAMPLE_RATE;
    const atEnd = this.complete && this.#from >= this.length;
    if (wasPlaying && !atEnd) this.play();
  }

  /** Schedules what is left to hear of a piece that begins at the position `start`. */
  #schedule(piece, start) {
    const skipped = Math.max(this.#from - start, 0);
    if (skipped >= piece.length / SAMPLE_RATE) return;
    const buffer = context.createBuffer(1, piece.length, SAMPLE_RATE);
    buffer.copyToChannel(Float32Array.from(piece, sample => sample / FULL_SCALE), 0);
    const source = new AudioBufferSourceNode(context, {buffer});
    source.connect(context.destination);
    source.start(this.#startTime + start + skipped - this.#from, skipped);
    this.#sources.push(source);
  }
}
