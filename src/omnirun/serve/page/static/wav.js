// The page's one audio format: mono, 16 bits, at SAMPLE_RATE. A piece of audio is an Int16Array.

export const SAMPLE_RATE = 24000;
export const FULL_SCALE = 32767;

export function fromBase64(encoded) {
  const bytes = Uint8Array.from(atob(encoded), character => character.charCodeAt(0));
  return new Int16Array(bytes.buffer);
}

export function fromFloats(samples) {
  return Int16Array.from(samples, sample => Math.round(Math.max(-1, Math.min(sample, 1)) * FULL_SCALE));
}

/** Returns a Blob of the pieces as one WAV file. */
export function toWav(pieces) {
  const size = pieces.reduce((sum, piece) => sum + piece.byteLength, 0);
  const uint32 = value => Uint32Array.of(value);
  const uint16 = value => Uint16Array.of(value);
  const format = [
    uint16(1), // integer PCM
    uint16(1), // channels
    uint32(SAMPLE_RATE),
    uint32(SAMPLE_RATE * 2), // bytes a second
    uint16(2), // bytes a sample
    uint16(16), // bits a sample
  ];
  const header = ["RIFF", uint32(36 + size), "WAVE", "fmt ", uint32(16), ...format, "data", uint32(size)];
  return new Blob([...header, ...pieces], {type: "audio/wav"});
}
