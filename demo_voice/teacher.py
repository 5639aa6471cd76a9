"""Step 1: has Piper read random words, and retimes its speech to the script's clock."""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from scipy.interpolate import make_interp_spline

from demo_voice.bands import BANDS, STEPS, analyse
from demo_voice.lexicon import Lexicon, Word, save_words
from demo_voice.pronounce import common_words
from demo_voice.recordings import Recordings
from demo_voice.script import schedule, spell

REPOSITORY, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
HOP = 256  # samples per unit of Piper's durations
LEAD = 0.008  # seconds by which its sound runs ahead of them
KNOWN_WORDS, READ_WORDS = 40_000, 24_000  # the most frequent: those that the talker trains on, and that Piper reads


class Teacher:
    def __init__(self) -> None:
        self._config = json.loads(Path(hf_hub_download(REPOSITORY, VOICE + ".json")).read_bytes())
        model = onnx.load(hf_hub_download(REPOSITORY, VOICE))
        (durations,) = (node.output[0] for node in model.graph.node if node.op_type == "Ceil")
        model.graph.output.append(onnx.ValueInfoProto(name=durations))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def read(self, words: list[Word]) -> np.ndarray:
        """Band amplitudes [characters * STEPS, BANDS]."""
        symbols = "^" + " ".join("".join(word.phones) + word.mark for word in words) + "$"
        table = self._config["phoneme_id_map"]
        ids = [i for symbol in symbols for i in table[symbol] + table["_"]][:-1]
        scales = np.array([0.2, 1.0, 0.0], np.float32)  # noise, length, duration noise
        audio, durations = self._session.run(None, {"input": [ids], "input_lengths": [len(ids)], "scales": scales})
        rate = self._config["audio"]["sample_rate"]
        starts = np.r_[0, np.cumsum(durations)[::2] * HOP / rate - LEAD]  # a symbol owns the filler before it
        spectrum = make_interp_spline(*analyse(audio.ravel(), rate), k=1)

        amplitudes, at = [], 1  # `at` counts symbols
        for word in words:
            edges = at + np.cumsum([0, *map(len, word.phones)])
            seconds = starts[edges]
            if starts[at] - starts[at - 1] < 0.1:  # a space with no pause in it belongs to both its words
                seconds[0] = (starts[at - 1] + starts[at]) / 2
            seconds[-1] += min((starts[edges[-1] + 1] - seconds[-1]) / 2, 0.04)
            amplitudes.append(spectrum(np.interp(schedule(word.letters, word.phones), range(len(edges)), seconds)))
            amplitudes.append(np.zeros((STEPS * len(word.mark), BANDS)))
            at = edges[-1] + len(word.mark) + 1
        return np.vstack(amplitudes).astype(np.float32)


def record(work: Path, utterances: int, threads: int) -> None:
    work.mkdir(parents=True, exist_ok=True)
    teacher, entries, rng = Teacher(), common_words(KNOWN_WORDS), np.random.default_rng(1)
    save_words(work, list(entries.values()))
    lexicon = Lexicon([entry for rank, entry in entries.items() if rank < READ_WORDS], rng)
    sentences = [lexicon.sample(int(rng.integers(6, 15)), {",": 0.06}) for _ in range(utterances)]
    with ThreadPoolExecutor(threads) as pool:
        amplitudes = np.vstack(list(pool.map(teacher.read, sentences)))
    _, phones = spell([word for words in sentences for word in words])
    Recordings(phones, amplitudes).save(work)
    print(f"{len(entries)} words pronounced, {len(phones) // STEPS} frames recorded")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the words and the recordings")
    parser.add_argument("--utterances", type=int, default=2400, help="of 6 to 14 words each")
    parser.add_argument("--threads", type=int, default=2, help="how many are read at once")
    args = parser.parse_args()
    record(args.work, args.utterances, args.threads)


if __name__ == "__main__":
    main()
