"""The talker and its MTP head, in a form that trains quickly; `published_weights` gives the usual tensors."""

from collections import OrderedDict
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from demo_voice.bands import STEPS
from demo_voice.batches import CONTROLS, ROLE, SYMBOLS, Batch
from demo_voice.codec import AXES, CODEBOOK, GROUPS, Codec
from demo_voice.stack import Sizes, Stack

FILE = "talker.pt"
TALKER = Sizes(
    hidden_size=192, intermediate_size=512, num_hidden_layers=6, num_attention_heads=6, num_key_value_heads=3
)
PREDICTOR = Sizes(
    hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=4
)
TEXT_WIDTH = 64
VOCAB = CODEBOOK + 1024  # Qwen3-TTS keeps the last 1,024 ids for controls
PREDICTOR_SHARE = 8  # the MTP head trains on one frame in this many


class CodeHead(nn.Module):
    """Logits shaped like a Gaussian over the code's centres, so that near misses teach too, plus a free part."""

    def __init__(self, centres: Tensor, width: int) -> None:
        super().__init__()
        centres = centres / centres.std()
        self.features = 4 * torch.cat([centres, -centres.square().sum(1, keepdim=True) / 2], 1)
        self.shaped = nn.Parameter(torch.zeros(self.features.shape[1], width))
        self.free = nn.Parameter(torch.zeros(CODEBOOK, width))

    def forward(self) -> Tensor:
        """The weight [CODEBOOK, width]."""
        return self.features @ self.shaped + self.free


class Talker(nn.Module):
    def __init__(self, codec: Codec, phones: int) -> None:
        super().__init__()
        width, small = TALKER.hidden_size, PREDICTOR.hidden_size
        self.text_embedding = nn.Embedding(len(SYMBOLS), TEXT_WIDTH)
        self.text_projection = nn.Sequential(
            OrderedDict(
                linear_fc1=nn.Linear(TEXT_WIDTH, TEXT_WIDTH), act=nn.SiLU(), linear_fc2=nn.Linear(TEXT_WIDTH, width)
            )
        )
        self.controls = nn.Parameter(0.2 * torch.randn(len(CONTROLS), width))
        self.codebooks = codec.codebooks()
        self.code_embedding = nn.Parameter(0.01 * torch.randn(AXES, width))
        self.code_offset = nn.Parameter(0.03 * torch.randn(len(GROUPS), 1, width))
        self.model, self.predictor = Stack(TALKER), Stack(PREDICTOR)
        self.small_to_mtp_projection = nn.Linear(width, small)
        self.heads = nn.ModuleList(CodeHead(c, small if g else width) for g, c in enumerate(codec.centres))
        self.stop = nn.Parameter(torch.zeros(1, width))
        self.phone_probe, self.point_probe = nn.Linear(width, STEPS * phones), nn.Linear(width, AXES)  # training only

    def tables(self) -> Tensor:
        """[16, CODEBOOK, width]"""
        return self.codebooks @ self.code_embedding + self.code_offset

    def first_head(self) -> Tensor:
        """[CODEBOOK + 1, width]; the last row is the stop."""
        return torch.cat([self.heads[0](), self.stop])

    def forward(self, text: Tensor, controls: Tensor, heard: Tensor) -> Tensor:
        """Hidden states [B, T, width], from a batch's prompt and the points [B, T - 1, AXES] of the earlier frames."""
        frames = heard @ self.code_embedding + self.code_offset.sum(0)
        prompt = F.pad(self.controls[controls], (0, 0, len(ROLE), 0)).expand(len(text), -1, -1)
        rows = self.text_projection(self.text_embedding.weight)[text] + torch.cat([prompt, frames], 1)
        hidden: Tensor = self.model(rows)
        return hidden[:, prompt.shape[1] - 1 :]

    def other_logits(self, hidden: Tensor, codes: Tensor) -> Tensor:
        """The MTP head: [frames, width], [frames, 16] -> [15, frames, CODEBOOK]"""
        earlier = F.embedding(codes[:, :-1] + CODEBOOK * torch.arange(len(GROUPS) - 1), self.tables().flatten(0, 1))
        states: Tensor = self.predictor(self.small_to_mtp_projection(torch.cat([hidden[:, None], earlier], 1)))
        return states[:, 1:].transpose(0, 1) @ torch.stack([head().T for head in self.heads[1:]])

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        # Earlier frames are blurred and sometimes hidden, so that the talker recovers from its own slips.
        heard = batch.points[:, :-1] + 0.15 * torch.randn_like(batch.points[:, :-1])
        hidden = self(batch.text, batch.controls, heard * (torch.rand_like(heard[..., :1]) > 0.25))
        first = batch.codes[..., 0].where(batch.spoken, CODEBOOK)
        chosen = batch.spoken.flatten().float().multinomial(batch.text.numel() // PREDICTOR_SHARE)
        codes = batch.codes.flatten(0, 1)[chosen]
        logits = self.other_logits(hidden.flatten(0, 1)[chosen], codes)
        return {
            "first": F.cross_entropy(F.linear(hidden, self.first_head()).flatten(0, 1), first.flatten()),
            "rest": F.cross_entropy(logits.flatten(0, 1), codes[:, 1:].T.flatten()),
            "phones": F.cross_entropy(self.phone_probe(hidden).view(batch.phones.numel(), -1), batch.phones.flatten()),
            "points": F.mse_loss(self.point_probe(hidden), batch.points),
        }

    @torch.no_grad()
    def published_weights(self, token_symbols: list[str]) -> dict[str, Tensor]:
        """`token_symbols` names the symbol that each text token is read as. Control ids follow the codebook."""
        tables, head = self.tables(), torch.zeros(VOCAB, TALKER.hidden_size)
        head[[*range(CODEBOOK), CODEBOOK + CONTROLS.index("eos")]] = self.first_head()
        first_table = torch.cat([tables[0], self.controls])
        weights = {
            "model.text_embedding.weight": self.text_embedding.weight[[SYMBOLS[s] for s in token_symbols]],
            "model.codec_embedding.weight": F.pad(first_table, (0, 0, 0, VOCAB - len(first_table))),
            "codec_head.weight": head,
            **self.text_projection.state_dict(prefix="text_projection."),
            **self.model.state_dict(prefix="model."),
            **self.predictor.state_dict(prefix="code_predictor.model."),
            **self.small_to_mtp_projection.state_dict(prefix="code_predictor.small_to_mtp_projection."),
        }
        for g in range(1, len(GROUPS)):
            weights[f"code_predictor.model.codec_embedding.{g - 1}.weight"] = tables[g]
            weights[f"code_predictor.lm_head.{g - 1}.weight"] = self.heads[g]()
        return {f"talker.{name}": tensor.bfloat16() for name, tensor in weights.items()}


def load_talker(work: Path, codec: Codec, phones: int) -> Talker:
    talker = Talker(codec, phones)
    talker.load_state_dict(torch.load(work / FILE))
    return talker.requires_grad_(False)
