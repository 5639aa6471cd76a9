"""A tiny seeded Qwen3-Omni, saved by transformers in the published layout, and what transformers makes of it."""

import json
from typing import NamedTuple

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

_WORDS = "user", "assistant"
_CONTROLS = "im_start im_end audio_start audio_pad audio_end image_pad video_pad tts_pad tts_bos tts_eos endoftext"
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}"
    "{{ '<|audio_start|><|audio_pad|><|audio_end|>' if part.type == 'audio' else part.text }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant{{ '\n' }}"
)
VOICES = {"chelsie": 101, "ethan": 102}


class Answer(NamedTuple):
    token_ids: list[int]
    codes: torch.Tensor
    waveform: torch.Tensor


def _save_tokenizer(folder):
    merges = [(word[:end], word[end]) for word in _WORDS for end in range(1, len(word))]
    vocab = {token: n for n, token in enumerate([*sorted(ByteLevel.alphabet()), *map("".join, merges)])}
    controls = {name: len(vocab) + n for n, name in enumerate(_CONTROLS.split())}
    added = {n: {"content": f"<|{name}|>", "special": True} for name, n in controls.items()}
    settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "added_tokens_decoder": added}
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges))
    for name, content in (
        ("vocab", vocab),
        ("tokenizer_config", settings),
        ("chat_template", {"chat_template": _TEMPLATE}),
    ):
        (folder / f"{name}.json").write_text(json.dumps(content))
    return controls | {word: vocab[word] for word in _WORDS}


def _config(ids):
    layers = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    # These are the published config's keys, which transformers 4 and 5 both read.
    rope = {
        "rope_theta": 1e6,
        "rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2], "interleaved": True},
    }
    text = layers | rope | {"max_position_embeddings": 512, "norm_topk_prob": True}
    marks = {f"{kind}_token_id": ids[f"{kind}_pad"] for kind in ("audio", "image", "video")}
    marks |= {"vision_start_token_id": ids["endoftext"], "audio_start_token_id": ids["audio_start"]}
    codec_marks = ("pad_id", "bos_id", "eos_token_id", "nothink_id", "think_bos_id", "think_eos_id")
    return transformers.Qwen3OmniMoeConfig(
        thinker_config=marks
        | {
            "text_config": text
            | {"vocab_size": 288, "hidden_size": 64, "num_hidden_layers": 3, "intermediate_size": 40}
            | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40},
            "audio_config": {"num_mel_bins": 20, "d_model": 24, "encoder_layers": 2, "encoder_attention_heads": 2}
            | {"encoder_ffn_dim": 40, "downsample_hidden_size": 6, "output_dim": 64, "n_window_infer": 200},
            "vision_config": {"depth": 1, "hidden_size": 8, "num_heads": 1, "intermediate_size": 8}
            | {"out_hidden_size": 64, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]},
        },
        talker_config=marks
        | {f"codec_{name}": 64 + n for n, name in enumerate(codec_marks)}
        | {"num_code_groups": 4, "thinker_hidden_size": 64, "accept_hidden_layer": 2, "speaker_id": VOICES}
        | {
            "spatial_merge_size": 2,
            "text_config": text
            | {"vocab_size": 64 + 1024, "hidden_size": 32, "intermediate_size": 48, "num_experts": 5}
            | {"num_experts_per_tok": 3, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 24},
            "code_predictor_config": layers
            | {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_code_groups": 4},
        },
        code2wav_config={"codebook_size": 64, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
        | {"num_attention_heads": 2, "num_key_value_heads": 2, "sliding_window": 5, "num_quantizers": 4}
        | {"decoder_dim": 32},
        **{f"{name}_token_id": ids[name] for name in ("im_start", "im_end", "tts_pad", "tts_bos", "tts_eos", *_WORDS)},
    )


class TinyOmni:
    def __init__(self, folder):
        self.folder, self.ids = folder, _save_tokenizer(folder)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            self.model = transformers.Qwen3OmniMoeForConditionalGeneration(_config(self.ids)).eval()
            for name, weight in self.model.named_parameters():  # zeros and ones would hide a forgotten tensor
                scale = 0.15 if weight.dim() == 1 else weight[0].numel() ** -0.5
                scale = 0.5 * scale if "code2wav.decoder" in name else 1 if "embed" in name else scale
                scale = weight.shape[-1] ** -0.5 if "experts" in name else scale
                weight.normal_(1.0 if "norm.weight" in name or "ln_post.weight" in name else 0.0, scale)
            self.model.thinker.lm_head.weight[[self.ids[f"{x}_pad"] for x in ("audio", "image", "video")]] = 0
            self.model.talker.codec_head.weight[self.model.config.talker_config.codec_eos_token_id] = 0
        self.model.save_pretrained(folder, max_shard_size="500KB")
        self.tokenizer = transformers.Qwen2Tokenizer.from_pretrained(folder)

    def prompt(self, messages, recordings=()):
        """Token ids with each recording's place widened, and the audio's arguments. Recordings are at 16 kHz."""
        from transformers.models.qwen3_omni_moe.processing_qwen3_omni_moe import _get_feat_extract_output_lengths

        text, audio = self.tokenizer.apply_chat_template(messages, chat_template=_TEMPLATE, tokenize=False), {}
        if recordings:
            options = {"sampling_rate": 16_000, "padding": True, "truncation": False, "return_attention_mask": True}
            heard = [transformers.WhisperFeatureExtractor(20)(x, **options, return_tensors="pt") for x in recordings]
            mel, mask = (
                torch.nn.utils.rnn.pad_sequence([x[name][0].movedim(-1, 0) for x in heard], batch_first=True).movedim(
                    1, -1
                )
                for name in ("input_features", "attention_mask")
            )
            audio = {"input_features": mel, "feature_attention_mask": mask}
            first, *others = text.split("<|audio_pad|>")
            counts = _get_feat_extract_output_lengths(mask.sum(1)).tolist()
            text = first + "".join("<|audio_pad|>" * count + rest for count, rest in zip(counts, others, strict=True))
        return self.tokenizer.encode(text), audio

    @torch.no_grad()
    def answer(self, token_ids, audio, tokens, frames, voice="Ethan"):
        """Greedy. The waveform is Code2Wav's forward pass over all the codes."""
        decoded, code2wav, ids = [], self.model.code2wav, torch.tensor([token_ids])
        hook = code2wav.register_forward_pre_hook(lambda _, inputs: decoded.append(inputs[0]))
        sequences, _ = self.model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            **audio,
            speaker=voice,
            thinker_max_new_tokens=tokens,
            thinker_do_sample=False,
            thinker_eos_token_id=self.ids["im_end"],
            talker_max_new_tokens=frames + 1,
            talker_do_sample=False,
        )
        hook.remove()
        [codes] = decoded
        return Answer(sequences[0, len(token_ids) :].tolist(), codes[0].T, code2wav(codes).flatten())
