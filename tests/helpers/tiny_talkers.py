"""Tiny CSM and Orpheus checkpoints, saved by their reference implementations, and what those make of a request."""

import functools
import json
from unittest import mock

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, processors

from tests.helpers.support import download

# snac scripts its activation for speed, with a function that newer versions of torch no longer have.
with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
    import snac

MIMI = "kyutai/mimi"
BOS, EOS, AUDIO, AUDIO_EOS = "<|begin_of_text|>", "<|end_of_text|>", "<|AUDIO|>", "<|audio_eos|>"
_LLAMA = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
SNAC_CONFIG = {
    "sampling_rate": 24_000,
    "encoder_dim": 2,
    "encoder_rates": [2, 4, 8, 8],
    "decoder_dim": 64,
    "decoder_rates": [8, 8, 4, 2],
    "attn_window_size": None,
    "vq_strides": [4, 2, 1],
}


def byte_tokenizer(special=(), added=()):
    """Like Llama 3's, it puts BOS in front unless it is told not to."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens([BOS, EOS, *special])
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in added])
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 256)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=BOS, eos_token=EOS, pad_token=EOS)


def randomize(model, std=0.15):
    """The default zeros and ones would hide a forgotten tensor."""
    for name, weight in model.named_parameters():
        weight.data.normal_(1.0 if "norm.weight" in name else 0.0, std)
    return model.eval()


@functools.cache
def real_mimi():
    return transformers.MimiModel.from_pretrained(download(MIMI)).eval()


def tiny_mimi(codebook_size):
    widths = {"codebook_dim": 16, "vector_quantization_hidden_dimension": 16, "num_key_value_heads": 4}
    sizes = {"num_filters": 4, "upsample_groups": 64, "sliding_window": 10, "num_quantizers": 6}
    config = transformers.MimiConfig(**_LLAMA, **widths, **sizes, codebook_size=codebook_size)
    mimi = randomize(transformers.MimiModel(config), 0.08)
    for name, buffer in mimi.named_buffers():
        if name.endswith("embed_sum"):
            buffer.normal_()
    return mimi


class TinyCsm:
    """With `codebook_size`, its codec is tiny too. Without, it is the published Mimi."""

    def __init__(self, folder, codebooks, codebook_size=None, tied=True):
        self.folder = folder
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            mimi = tiny_mimi(codebook_size) if codebook_size else real_mimi()
            size = mimi.config.codebook_size
            shared = {**_LLAMA, "num_key_value_heads": 2, "num_codebooks": codebooks, "vocab_size": size + 3}

            def rope(length):
                factors = {"factor": 32.0, "low_freq_factor": 0.125, "high_freq_factor": 0.5}
                return {"rope_type": "llama3", "original_max_position_embeddings": length, **factors}

            depth = {**shared, "hidden_size": 128, "backbone_hidden_size": 64, "rope_scaling": rope(16)}
            config = transformers.CsmConfig(
                **shared,
                rope_scaling=rope(64),
                depth_decoder_config=depth,
                codec_config=mimi.config,
                text_vocab_size=260,
                bos_token_id=256,
                pad_token_id=None,
                audio_token_id=258,
                audio_eos_token_id=259,
                codebook_pad_token_id=size + 2,
                tie_codebooks_embeddings=tied,
            )
            model = randomize(transformers.CsmForConditionalGeneration(config))
        model.codec_model = mimi
        # transformers would draw the ids that the codec lacks, which a trained model has learnt not to.
        # A logit that is the mean of the others is never the largest.
        model.lm_head.weight.data[size:] = model.lm_head.weight.data[:size].mean(0)
        heads = model.depth_decoder.codebooks_head.weight.data
        heads[..., size:] = heads[..., :size].mean(2, keepdim=True)
        model.save_pretrained(folder)
        self.model = transformers.CsmForConditionalGeneration.from_pretrained(folder).eval()
        tokenizer = byte_tokenizer(special=[AUDIO, AUDIO_EOS])
        tokenizer.save_pretrained(folder)
        self.processor = transformers.CsmProcessor(transformers.EncodecFeatureExtractor(), tokenizer)

    def generate(self, text, frames, speaker=0, context=None):
        """Greedy codes [frames, codebooks] and their audio. `context` is a recording's words and its samples."""
        prompt = f"{BOS}[{speaker}]{text}{EOS}"
        audio = None
        if context:
            words, audio = context
            prompt = f"{BOS}[{speaker}]{words}{EOS}{AUDIO}{AUDIO_EOS}{prompt}"
        inputs = self.processor(prompt, audio)
        if context:
            self._encode_only_its_codebooks()
        greedy = {"do_sample": False, "depth_decoder_do_sample": False}
        output = self.model.generate(
            **inputs, **greedy, max_new_tokens=frames, output_audio=True, return_dict_in_generate=True
        )
        return output.sequences[0], output.audio[0].numpy()

    def _encode_only_its_codebooks(self):
        codec = self.model.codec_model
        codec.encode = functools.partial(type(codec).encode, codec, num_quantizers=self.model.config.num_codebooks)


class TinyOrpheus:
    """Its SNAC is in `codec_folder`. Without `noise`, the noise layers are there and add nothing."""

    def __init__(self, folder, noise=False, **snac_changes):
        self.folder = folder / "talker"
        self.codec_folder = folder / "snac"
        config = transformers.LlamaConfig(
            **_LLAMA, num_key_value_heads=2, vocab_size=156_940, tie_word_embeddings=True, eos_token_id=128_009
        )
        snac_config = SNAC_CONFIG | snac_changes
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.model = randomize(transformers.LlamaForCausalLM(config))
            self.snac = snac.SNAC(**snac_config).eval()
            for name, weight in self.snac.named_parameters():
                if name.endswith(("alpha", "original0")):
                    weight.data *= torch.rand_like(weight) + 0.6
                if name.endswith("linear.parametrizations.weight.original0") and not noise:
                    weight.data.zero_()
        self.model.save_pretrained(self.folder)
        self.tokenizer = byte_tokenizer(added=["<custom_token_10>", "<giggle>"])
        self.tokenizer.save_pretrained(self.folder)
        self.codec_folder.mkdir()
        (self.codec_folder / "config.json").write_text(json.dumps(snac_config))
        torch.save(self.snac.state_dict(), self.codec_folder / "pytorch_model.bin")
        self.codec_key = f"model.codec_path={self.codec_folder}"

    def generate(self, text, max_tokens, voice="tara", **options):
        """Greedy tokens, from the makers' prompt and only among those that their decoder takes at each place."""
        body = self.tokenizer(f"{voice}: {text}", add_special_tokens=False).input_ids
        prompt = [128_259, 128_000, *body, 128_009, 128_260, 128_261, 128_257]

        def allowed(_, token_ids):
            place = (len(token_ids) - len(prompt)) % 7
            first = 128_256 + 10 + 4096 * place
            return [*range(first, first + 4096), *[128_258] * (place == 0)]

        options |= {"do_sample": False, "eos_token_id": 128_258, "prefix_allowed_tokens_fn": allowed}
        output = self.model.generate(torch.tensor([prompt]), max_new_tokens=max_tokens, **options)
        return output[0, len(prompt) :].tolist()

    def decode(self, token_ids):
        """The samples of all whole frames, in one pass of the `snac` package."""
        codes = torch.tensor(token_ids[: len(token_ids) // 7 * 7]).view(-1, 7) - 128_266 - 4096 * torch.arange(7)
        levels = [codes[:, places].reshape(1, -1) for places in ([0], [1, 4], [2, 3, 5, 6])]
        with torch.no_grad():
            return self.snac.decode(levels)[0, 0].numpy()
