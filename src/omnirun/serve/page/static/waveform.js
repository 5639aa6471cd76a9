// Draws audio as bars, of which those that have been played are darker.

import {FULL_SCALE} from "./wav.js";

const SAMPLES_PER_PEAK = 120;
const BAR_PITCH_PX = 4;
const QUIETEST_SCALE = 0.1; // so that near silence is not drawn at full height

export class Waveform {
  #canvas;
  #peaks = [];
  #samples = 0;
  #loudest = QUIETEST_SCALE;

  constructor(canvas) {
    this.#canvas = canvas;
  }

  append(piece) {
    for (const sample of piece) {
      const index = Math.floor(this.#samples / SAMPLES_PER_PEAK);
      this.#peaks[index] = Math.max(this.#peaks[index] ?? 0, Math.abs(sample) / FULL_SCALE);
      this.#loudest = Math.max(this.#loudest, this.#peaks[index]);
      this.#samples += 1;
    }
  }

  /** `played` is the share of the audio that has been played, from 0 to 1. */
  draw(played) {
    const canvas = this.#canvas;
    const peaks = this.#peaks;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    const pen = canvas.getContext("2d");
    pen.fillStyle = getComputedStyle(canvas).color;
    const pitch = BAR_PITCH_PX * devicePixelRatio;
    const bars = Math.floor(canvas.width / pitch);
    for (let bar = 0; bar < bars; bar++) {
      const first = Math.floor(bar / bars * peaks.length);
      const end = Math.ceil((bar + 1) / bars * peaks.length);
      const peak = Math.max(0, ...peaks.slice(first, end));
      const height = Math.max(peak / this.#loudest * canvas.height, pitch / 2);
      pen.globalAlpha = bar / bars < played ? 1 : 0.4;
      pen.fillRect(bar * pitch, (canvas.height - height) / 2, pitch / 2, height);
    }
  }
}
