"""The inputs that `pin.py` gives a release. Between them, the rows use every request field but `audio`."""

import json
import string

import soundfile
import torch
import transformers
from pinned import DATA
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

REF_TEXT = "This is my voice."

# Release 0.1 ends the first segment inside "z. B." and the second after "14.", and the job is killed there. A proper
# segmenter cuts at neither place, and agrees about the rest.
LONG_TEXT = """\
Liebe Nachbarn, auch in diesem Jahr wollen wir wieder gemeinsam feiern und laden euch alle herzlich dazu ein. \
Wer beim Aufbau helfen kann, trägt sich bitte in die Liste ein, die seit gestern neben den Briefkästen hängt. \
Bringt bitte etwas zu essen mit, z. B. Brot aus der Bäckerei am Markt oder einen großen Salat für den langen Tisch. \
Getränke, Bänke und Geschirr besorgen wir wie immer selbst, und für die Kinder bauen wir hinter dem Haus ein Zelt auf. \
Das Fest ist am 14. August im Hof und beginnt am frühen Nachmittag, sobald die letzten Tische an ihrem Platz stehen. \
Bei Regen ziehen wir in den großen Saal um. Der Schlüssel liegt beim Hausmeister.

Wir freuen uns auf euch.
"""


def write_inputs(folder):
    """Returns the embedding of a voice."""
    golden = load_file(DATA / "qwen3_tts" / "base" / "goldens" / "xvector.safetensors")
    soundfile.write(folder / "recording.wav", golden["ref_audio"].numpy(), 24_000)
    (folder / "long.txt").write_text(LONG_TEXT, encoding="utf-8")
    (folder / "question.txt").write_text("Is it late?\n")
    _write_text_model(folder / "text_model")

    width = golden["speaker_embedding"].numel()
    embedding = [round(x, 2) for x in torch.randn(width, generator=torch.Generator().manual_seed(0)).tolist()]
    _write_rows(folder / "speech.jsonl", {"text": "Good day.", "max_tokens": 3}, _speech_rows(embedding))
    _write_rows(folder / "text.jsonl", {"text": "Why?", "max_tokens": 12, "temperature": 1}, _TEXT_ROWS)
    _write_rows(folder / "omni.jsonl", {"text": "Why?", "max_tokens": 6, "regex": "[a-z]{9}"}, _OMNI_ROWS)
    _write_rows(folder / "story.jsonl", {"voice": "recorded", "max_tokens": 2, "export": ["codes"]}, _STORY_ROWS)
    return embedding


def _speech_rows(embedding):
    return {
        "recorded": {"voice": "recorded", "export": ["codes", "waveform", "hidden"], "export_positions": "last"},
        "embedded": {"voice": "embedded", "export": ["codes", "waveform"]},
        "in_context": {"ref_audio": "recording.wav", "ref_text": REF_TEXT},
        "clone": {"ref_audio": "recording.wav", "ref_text": REF_TEXT, "clone": "embedding"},
        "speaker_embedding": {"speaker_embedding": embedding, "audio_format": "flac"},
        "language": {"voice": "embedded", "language": "English"},
        "text_layout": {"voice": "embedded", "text_layout": "whole"},
        "mtp": {"voice": "embedded", "mtp": {"temperature": 0.5, "top_k": 3, "top_p": 0.9}},
        "split": {"voice": "embedded", "text": "Good day. Come in.", "split": "sentence", "max_tokens": 1},
        "error": {"voice": "nobody"},
    }


_TEXT_ROWS = {
    "plain": {},
    "priority": {"priority": -1, "additional_information": {"nudge": 5}},
    "text_file": {"text": None, "text_file": "question.txt"},
    "messages": {"text": None, "messages": [{"role": "system", "content": "Hush."}, {"role": "user", "content": "?"}]},
    "token_ids": {"text": None, "token_ids": [5, 6, 7]},
    "prompt_embeds": {"text": None, "prompt_embeds": [[0.5, -0.25] * 8, [-1.0, 0.75] * 8]},
    "raw": {"raw": True},
    "min_tokens": {"min_tokens": 4, "logit_bias": {"0": 50}},
    "ignore_eos": {"ignore_eos": True, "logit_bias": {"0": 50}},
    "stop": {"stop": ["ab"], "regex": "xyab[a-z]{9}"},
    "stop_token_ids": {"stop_token_ids": [5], "allowed_token_ids": [5, 6, 7]},
    "bad_words": {"bad_words": ["a", [2, 2]], "allowed_token_ids": [1, 2, 3]},
    "greedy": {"temperature": 0},
    "top_k": {"top_k": 2},
    "top_p": {"top_p": 0.3},
    "min_p": {"min_p": 0.3},
    "repetition_penalty": {"repetition_penalty": 5, "allowed_token_ids": [1, 2, 3]},
    "frequency_penalty": {"frequency_penalty": 2, "allowed_token_ids": [1, 2, 3]},
    "presence_penalty": {"presence_penalty": -2, "allowed_token_ids": [1, 2, 3]},
    "json_schema": {"json_schema": {"enum": ["yes", "no"]}},
    "logprobs": {"logprobs": 2, "max_tokens": 2},
    "export": {"export": ["hidden", "hidden.0", "token_ids"], "export_positions": "output"},
}

_OMNI_ROWS = {
    "talker": {"talker": {"max_tokens": 2, "temperature": 0.7}, "export": ["codes"]},
    "instructions": {"talker": {"max_tokens": 2, "temperature": 0.7}, "export": ["codes"], "instructions": "Calm."},
}

_STORY_ROWS = {
    "first": {"text": "Guten Tag."},
    "error": {"text": "Hallo.", "voice": "nobody"},
    "second": {"text": "Hört gut zu.", "voice": "embedded"},
    "long": {"text_file": "long.txt"},
    "third": {"text": "Das war alles."},
    "fourth": {"text": "Bis bald.", "voice": "embedded"},
}


def _write_rows(path, common, rows):
    lines = []
    for name, own in rows.items():
        fields = {"id": name, "seed": 1} | common | own
        given = {field: value for field, value in fields.items() if value is not None}
        lines.append(json.dumps(given, ensure_ascii=False) + "\n")
    path.write_text("".join(lines), encoding="utf-8")


def _write_text_model(folder):
    """A Llama with random weights, whose tokens are the printable ASCII characters. Token 0 ends an answer."""
    tokens = ["<|end|>", *string.ascii_letters, *string.digits, *string.punctuation, "Ġ", "Ċ"]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:1])

    config = transformers.LlamaConfig(
        vocab_size=len(tokens),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=256,
        bos_token_id=None,
        eos_token_id=0,
        initializer_range=0.3,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}<|end|>{% endfor %}assistant: "
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": tokens[0], "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
