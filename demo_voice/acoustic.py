"""A fast copy of the teacher, from phones to levels. It gives the talker fresh text at every update."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from demo_voice.bands import BANDS, HARMONICS, STEPS
from demo_voice.codec import Codec
from demo_voice.script import SILENCE

FILE = "acoustic.pt"
WIDTH, LAYERS = 192, 3


class Acoustic(nn.Module):
    def __init__(self, phones: list[str], gain: Tensor) -> None:
        super().__init__()
        self.index = {phone: i for i, phone in enumerate(phones)}
        self.gain = gain  # [BANDS] amplitude of one unit of `expand`
        self.embed = nn.Embedding(len(phones), WIDTH // STEPS)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(3 * WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)) for _ in range(LAYERS)
        )
        self.out = nn.Linear(WIDTH, STEPS * BANDS)

    def ids(self, phones: list[str]) -> Tensor:
        """[frames, STEPS]; the few foreign phones that the teacher never read are left silent."""
        return torch.tensor([self.index.get(phone, self.index[SILENCE]) for phone in phones]).view(-1, STEPS)

    def forward(self, ids: Tensor) -> Tensor:
        """[frames, STEPS] -> levels [frames, STEPS * BANDS]"""
        x = self.embed(ids).flatten(1)  # [frames, WIDTH]
        for block in self.blocks:
            y = F.layer_norm(x, (WIDTH,))
            x = x + block(torch.cat([y.roll(1, 0), y, y.roll(-1, 0)], 1))
        levels: Tensor = self.out(x)
        return levels * (ids != self.index[SILENCE]).repeat_interleave(BANDS, 1)

    def render(self, ids: Tensor) -> Tensor:
        """As `forward`, with the formants that averaging flattened made sharp again."""
        voiced, noise = self(ids).view(-1, BANDS).tensor_split([len(HARMONICS)], 1)
        smooth = F.pad(voiced, (2, 2), "replicate").unfold(1, 5, 1).mean(2)
        return torch.cat([2 * voiced - smooth, noise], 1).clamp(min=0).view(len(ids), -1)


def save_acoustic(work: Path, model: Acoustic, codec: Codec) -> None:
    saved = {"phones": list(model.index), "gain": model.gain, "weights": model.state_dict(), "codec": codec._asdict()}
    torch.save(saved, work / FILE)


def load_acoustic(work: Path) -> tuple[Acoustic, Codec]:
    saved = torch.load(work / FILE)
    model = Acoustic(saved["phones"], saved["gain"])
    model.load_state_dict(saved["weights"])
    return model.requires_grad_(False), Codec(**saved["codec"])
