"""A tiny Pocket TTS checkpoint, saved by transformers, and what transformers makes of a request."""

import itertools
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from omnirun.models import normal_noise
from tests.helpers.tiny_talkers import randomize

LATENT_DIM = 8
LONG_WORD = "incomprehensibilities"
VOICES = {"alba": 21, "jean": 32, "marius": 21}  # their positions, which end within a block and with one
_ROLES = "audio_prompt_token", "audio_latent_token", "audio_prompt_bos_token", "audio_bos_token"
_TOKENS = {role: f"<|{role.removesuffix('_token')}|>" for role in _ROLES}
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEMPLATE = "{{ messages[0].content[0].text | trim }}"


def _tokenizer():
    """Each byte is a token, and so is LONG_WORD. As in the published one, the normalizer gives a text its full stop."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {byte: n for n, byte in enumerate(alphabet)}
    vocabulary[f"Ġ{LONG_WORD}"] = vocabulary.pop("ÿ")  # a byte that no UTF-8 holds
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Replace("\n", " "), normalizers.Replace(Regex(r"(?<=[a-z]),?$"), ".")]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*_TOKENS.values(), "<pad>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", extra_special_tokens=_TOKENS
    )


class TinyPocket:
    """Its end-of-speech logit is above the threshold in about every third frame."""

    def __init__(self, folder, flow_type="lsd", num_flow_steps=1, has_encoder=True, **changes):
        self.folder = folder / "talker"
        self.codec_folder = folder / "codec"
        shared = {**_SIZES, "latent_dim": LATENT_DIM}
        flow = {"hidden_size": 64, "num_hidden_layers": 2, "latent_dim": LATENT_DIM, "condition_dim": 64}
        config = transformers.PocketTTSConfig(
            **shared | changes,
            **{f"{role}_id": 256 + n for n, role in enumerate(_ROLES)},
            flow_head_config={**flow, "flow_type": flow_type},
            vocab_size=261,
            pad_token_id=260,
        )
        sizes = {"num_key_value_heads": 4, "num_filters": 4, "upsample_groups": 64, "sliding_window": 40}
        codec_config = transformers.PocketTTSAudioTokenizerConfig(**shared, **sizes)
        if not has_encoder:
            codec_config.encoder_config = None
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            codec = randomize(transformers.PocketTTSAudioTokenizerModel(codec_config), 0.12)
            self.model = model = randomize(transformers.PocketTTSForConditionalGeneration(config), 0.08)
            model.latent_mean.normal_()
            model.latent_std.uniform_(0.5, 2)
            model.eos_head.weight.data *= 4
            model.model.audio_latent_proj.weight.data *= 4
            voices = {name: torch.randn(1, length, 64) for name, length in VOICES.items()}
        model.generation_config = transformers.GenerationConfig(
            return_dict_in_generate=True, do_sample=True, temperature=0.3, num_flow_steps=num_flow_steps
        )
        codec.save_pretrained(self.codec_folder)
        codec.name_or_path = str(self.codec_folder)
        extractor = transformers.PocketTTSFeatureExtractor()
        self.processor = transformers.PocketTTSProcessor(extractor, _tokenizer(), codec, chat_template=_TEMPLATE)
        self.processor.save_pretrained(self.folder)
        (self.folder / "voices").mkdir()
        for name, embeds in voices.items():
            with torch.no_grad():
                layers = model.model(inputs_embeds=embeds, use_cache=True).cache.layers
            tensors = {f"layers.{n}.keys": layer.keys.contiguous() for n, layer in enumerate(layers)}
            tensors |= {f"layers.{n}.values": layer.values.contiguous() for n, layer in enumerate(layers)}
            save_file(tensors, self.folder / "voices" / f"{name}.safetensors")

        model.eos_head.bias.data.fill_(-100)
        scores = self._generate("To set the bias.", "alba", seed=0, max_new_tokens=30, output_scores=True).scores
        model.eos_head.bias.data -= torch.cat(scores).quantile(0.65) + 4
        model.save_pretrained(self.folder)

    def generate(self, text, voice="alba", seed=None, **options):
        """Latents [frames, dim] and their audio. `voice` is a name or samples. A `seed` gives omnirun's noise."""
        latents = self._generate(text, voice, seed, **options).audio_latents[0]
        return latents, self.processor.decode(latents).numpy()

    def _generate(self, text, voice, seed, **options):
        prompt = text + _TOKENS["audio_bos_token"]
        num_cached = 0
        if isinstance(voice, str):
            inputs = self.processor(prompt, return_tensors="pt")
            saved = load_file(self.folder / "voices" / f"{voice}.safetensors")
            layers = [(saved[f"layers.{n}.keys"], saved[f"layers.{n}.values"]) for n in range(len(saved) // 2)]
            options["cache"] = transformers.DynamicCache(layers, config=self.model.config)
            num_cached = VOICES[voice]
        else:
            prompt = _TOKENS["audio_prompt_bos_token"] + _TOKENS["audio_prompt_token"] + prompt
            inputs = self.processor(prompt, [voice], sampling_rate=24_000, return_tensors="pt")
        positions = itertools.count(num_cached + inputs["input_ids"].shape[1] - 1)

        def noise(*_, **__):
            counters = next(positions) * LATENT_DIM + torch.arange(LATENT_DIM)
            return normal_noise(torch.tensor([seed or 0]), counters[None])

        with mock.patch.object(torch, "randn", noise):
            return self.model.generate(**inputs, do_sample=seed is not None, **options)
