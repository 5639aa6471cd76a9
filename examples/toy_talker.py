"""A speech model of your own: a Llama that reads a byte and samples a code each step, and a codec that looks ahead.

    python examples/toy_talker.py toy
    PYTHONPATH=examples omnirun +runner=ar model.path=toy model.loader._target_=toy_talker.load text=Hello.

The first command writes a checkpoint to the folder `toy`. Its weights are random, so it only buzzes.
"""

import json
import sys
from pathlib import Path

import attrs
import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from omnirun import Request, models

NO_TEXT = 256  # what a step reads once the text has run out
TAPS = 6  # a frame's samples depend on this many frames: some before it, itself, and the lookahead


@attrs.frozen(kw_only=True)
class Spec(models.DecoderSpec):
    """The keys of config.json."""

    vocab_size: int  # the codes, and EOS
    eos_token_id: int
    codec_width: int
    lookahead: int
    sample_rate: int
    samples_per_frame: int


def tokenize(text: str) -> list[int]:
    return list(text.encode())


def read_bytes(request: Request) -> list[int]:
    if request.messages is not None:
        raise models.RequestError("this model cannot read messages. Give text.")
    ids = request.token_ids or tokenize(request.text or "")
    if max(ids, default=0) >= NO_TEXT:
        raise models.RequestError(f"this model's token_ids are bytes. Use ids below {NO_TEXT}.")
    return ids


def make_prompt(ids: list[int]) -> models.Prompt:
    """A row is (code, byte). Only the first is the prompt: the others wait for the codes that will be sampled."""
    rows = np.array([(models.ABSENT, byte) for byte in ids], np.int32)
    return models.Prompt(rows=rows, length=1, max_tokens=2 * len(ids) + 16, has_voice=True)


class ByteFeed:
    """The PromptFeed. Until the last piece has come, the talker may not run ahead of its text."""

    def __init__(self) -> None:
        self.ids: list[int] = []

    def __call__(self, request: Request, /, *, started: bool, last: bool) -> models.Prompt | None:
        self.ids += read_bytes(request)
        if not self.ids:
            return None
        prompt = make_prompt(self.ids)
        return prompt if last else attrs.evolve(prompt, num_ready_rows=len(self.ids))


class BytePrompter:
    """The Prompter."""

    ignored_fields = frozenset({"voice", "language", "instructions", "text_layout", "ref_audio", "speaker_embedding"})

    def __call__(self, request: Request, /) -> models.Prompt:
        return make_prompt(read_bytes(request))

    def default_max_tokens(self, length: int, /) -> int:
        return 2 * length + 16

    def open(self) -> ByteFeed:
        return ByteFeed()


@attrs.frozen
class History:
    """The CodecState."""

    vectors: Tensor  # [slots, frames, width]: the frames just before each slot's next one

    def per_slot(self) -> list[Tensor]:
        return [self.vectors]


@attrs.frozen(kw_only=True)
class Codec:
    """The StreamingCodec: one convolution over the codes' vectors, with silence before and after the utterance."""

    table: Tensor  # [codes, width]
    kernel: Tensor  # [samples_per_frame, width, TAPS]
    volume: float
    sample_rate: int
    samples_per_frame: int
    lookahead: int
    delay: int = 0

    def new_state(self, slots: int, max_chunk: int, /) -> History:
        return History(self.table.new_zeros(slots, TAPS - 1 - self.lookahead, self.table.shape[1]))

    def prefill(self, batch: models.CodecBatch, state: History, /) -> None:
        self.decode(batch, state)

    def decode(self, batch: models.CodecBatch, state: History, /) -> Tensor:
        codes = batch.codes[:, :, 0]  # [batch, frames + lookahead]
        new = self.table[codes.clamp(min=0)].masked_fill(codes[:, :, None] == models.ABSENT, 0)
        # A request that starts here finds the history of the slot's last one.
        history = state.vectors[batch.slots].masked_fill(batch.starts[:, None, None] == 0, 0)
        vectors = torch.cat([history, new], 1)

        # The lookahead will come again, so it stays out of the history.
        frames = codes.shape[1] - self.lookahead
        state.vectors[batch.slots] = vectors[:, frames : frames + history.shape[1]]
        windows = vectors.unfold(1, TAPS, 1)  # [batch, frames, width, TAPS]
        return self.volume * torch.einsum("bfwt,swt->bfs", windows, self.kernel).tanh().flatten(1)


def load(context: models.LoadContext, *, volume: float = 0.25) -> models.Model:
    """The Loader. `+model.loader.volume=0.5` makes it louder."""
    spec = context.checkpoint.read("config", Spec)
    max_len = context.max_len(spec)
    weights = context.checkpoint.weights()
    reader = models.Reader(weights, context.backend)
    codec_reader = models.Reader(weights, context.codec_backend) / "codec"

    code_table = reader.tensor("model.embed_tokens.weight", spec.vocab_size, spec.hidden_size)
    byte_table = reader.tensor("embed_bytes.weight", NO_TEXT + 1, spec.hidden_size)
    codec = Codec(
        table=codec_reader.tensor("table", spec.vocab_size, spec.codec_width),
        kernel=codec_reader.tensor("kernel", spec.samples_per_frame, spec.codec_width, TAPS),
        volume=volume,
        sample_rate=spec.sample_rate,
        samples_per_frame=spec.samples_per_frame,
        lookahead=spec.lookahead,
    )
    model = models.Model(
        prompter=BytePrompter(),
        embed=lambda rows, positions: code_table[rows[:, 0]] + byte_table[rows[:, 1]],
        blank_row=(spec.eos_token_id, NO_TEXT),  # so the first row, which has no code, reads EOS
        backbone=models.load_backbone(spec, models.DecoderFeatures(), reader / "model", max_len),
        head=(reader / "lm_head").linear(spec.vocab_size, spec.hidden_size),
        max_len=max_len,
        eos_token_ids=frozenset({spec.eos_token_id}),
        speech=models.Speech(codec=codec, layout=models.FlatLayout(), tokenize=tokenize),
    )
    weights.finish(unused=[])
    return model


def main(path: str) -> None:
    vocab, width, inner, codec_width, samples = 33, 32, 64, 8, 480
    config = {
        "vocab_size": vocab,
        "eos_token_id": vocab - 1,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 1024,
        "codec_width": codec_width,
        "lookahead": 2,
        "sample_rate": 24_000,
        "samples_per_frame": samples,
    }
    layer = "model.layers.0"
    shapes = {
        "model.embed_tokens.weight": (vocab, width),
        "embed_bytes.weight": (NO_TEXT + 1, width),
        **{f"{layer}.self_attn.{name}_proj.weight": (width, width) for name in "qkvo"},
        **{f"{layer}.mlp.{name}_proj.weight": (inner, width) for name in ("gate", "up")},
        f"{layer}.mlp.down_proj.weight": (width, inner),
        "lm_head.weight": (vocab, width),
        "codec.table": (vocab, codec_width),
        "codec.kernel": (samples, codec_width, TAPS),
    }
    generator = torch.Generator().manual_seed(0)
    tensors = {name: 0.2 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    for norm in f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm", "model.norm":
        tensors[f"{norm}.weight"] = torch.ones(width)

    folder = Path(path)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file(tensors, folder / "model.safetensors")
    print(f"Wrote {folder}")


if __name__ == "__main__":
    main(*sys.argv[1:])
