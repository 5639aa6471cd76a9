// Records from the microphone.

import {SAMPLE_RATE, fromFloats, toWav} from "./wav.js";

export const LONGEST_S = 60; // the server's limit for a voice's recording

const ADVICE = {
  NotAllowedError: "The browser blocked the microphone. Allow it in this site's settings, or choose a file.",
  NotFoundError: "No microphone was found. Connect one, or choose a file.",
};

/** Starts recording. Returns a function that stops it and gives the recording as a WAV Blob. */
export async function startRecording() {
  if (!isSecureContext) {
    throw new Error("A browser offers the microphone only on localhost or over HTTPS. Use one, or choose a file.");
  }
  const stream = await navigator.mediaDevices.getUserMedia({audio: true}).catch(error => {
    throw new Error(ADVICE[error.name] ?? "The microphone did not start. Close what else uses it, or choose a file.");
  });
  const recorder = new MediaRecorder(stream);
  const recorded = new Promise(resolve => recorder.addEventListener("dataavailable", event => resolve(event.data)));
  recorder.start();
  return async () => {
    recorder.stop();
    for (const track of stream.getTracks()) track.stop();
    return asWav(await recorded);
  };
}

/** Each browser records in a format of its own, so the page converts it to one. */
async function asWav(recording) {
  const decoder = new OfflineAudioContext({length: 1, sampleRate: SAMPLE_RATE});
  const audio = await decoder.decodeAudioData(await recording.arrayBuffer()).catch(() => {
    throw new Error("Nothing was recorded. Record again, for longer.");
  });
  const samples = audio.getChannelData(0).subarray(0, LONGEST_S * SAMPLE_RATE);
  return toWav([fromFloats(samples)]);
}
