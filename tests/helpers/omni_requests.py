"""Settings, sounds and messages for requests to the tiny Qwen3-Omni."""

import numpy as np

TOKENS, FRAMES = 9, 14
GREEDY = {
    "temperature": 0,
    "max_tokens": TOKENS,
    "export": ["codes"],
    "talker": {"temperature": 0, "max_tokens": FRAMES},
}
AUDIO = {"type": "audio"}


def sound(seconds, seed=0):
    time = np.arange(int(16_000 * seconds)) / 16_000
    noise = np.random.default_rng(seed).normal(size=len(time))
    return (0.3 * np.sin(2000 * (1 + seed) * time**2) + 0.1 * noise * np.sin(9 * time)).astype(np.float32)


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]}
