"""What talkers share in reading the text that they are to speak."""

import json
from collections.abc import Callable, Collection

import attrs
from tokenizers import Tokenizer

from omnirun.errors import ConfigError, RequestError
from omnirun.models.loading.checkpoint import Checkpoint
from omnirun.models.text.byte_tokenizer import decode_bytes, encode_bytes
from omnirun.models.text.tokenizer_files import read_tokenizer
from omnirun.request.prepared import Prompt
from omnirun.request.request import Request

# A talker sometimes never ends. These cap its frames far above any real speaking rate.
MIN_FRAME_CAP = 192
FRAMES_PER_TOKEN = 12


def frame_cap(num_tokens: int) -> int:
    """The most frames to make for a text of this many tokens, if its request sets no limit."""
    return max(MIN_FRAME_CAP, FRAMES_PER_TOKEN * num_tokens)


def refuse_messages(request: Request) -> None:
    if request.messages is not None:
        raise RequestError("a speech model cannot read messages. Give text.")


class PlainTokenizer:
    """A checkpoint's tokenizer, for users' text. It adds no special token, and the name of one stays plain text.

    With `reads_tags`, the special tokens that a fine-tune has added for its users, such as <whisper>, are read as
    tokens. Those that have a role or are written <|like this|> still stay text.

    A preset with random weights has no files, and gets one token for each byte.

    special_ids: The ids of the special tokens, by their roles in tokenizer_config.json, such as "bos_token".
    """

    def __init__(self, checkpoint: Checkpoint, *, reads_tags: bool = False) -> None:
        self.special_ids: dict[str, int] = {}
        self._tokenizer = None
        folder = checkpoint.tokenizer_folder
        if folder is None:
            return
        if not (folder / "tokenizer.json").exists():
            raise ConfigError(f"{folder} has no tokenizer.json, so it cannot read text. Add the base model's.")
        files = read_tokenizer(checkpoint, folder)
        self._tokenizer = files.tokenizer
        if reads_tags:
            self._tokenizer = _with_ordinary_tags(files.tokenizer, files.special_tokens.values())
        self._tokenizer.encode_special_tokens = True
        for role, token in files.special_tokens.items():
            if (token_id := self._tokenizer.token_to_id(token)) is not None:
                self.special_ids[role] = token_id

    def __call__(self, text: str) -> list[int]:
        if self._tokenizer is None:
            return encode_bytes(text)
        [encoding] = self._tokenizer.encode_batch([text], add_special_tokens=False)  # `encode` would hold the GIL
        token_ids: list[int] = encoding.ids
        return token_ids

    def decode(self, token_ids: list[int]) -> str:
        return decode_bytes(token_ids) if self._tokenizer is None else str(self._tokenizer.decode(token_ids))


def _with_ordinary_tags(tokenizer: Tokenizer, with_a_role: Collection[str]) -> Tokenizer:
    special = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
    tags = {name for name in special if name not in with_a_role and not name.startswith("<|")}
    if not tags:
        return tokenizer
    # The library has no call that makes a special token ordinary again.
    saved = json.loads(tokenizer.to_str())
    for token in saved["added_tokens"]:
        if token["content"] in tags:
            token["special"] = False
    return Tokenizer.from_str(json.dumps(saved))


class WholeTextFeed:
    """The PromptFeed of a talker that reads all its text before it speaks. It starts with the last piece."""

    def __init__(self, prompter: Callable[[Request], Prompt]) -> None:
        self._prompter = prompter
        self._text = ""
        self._token_ids: list[int] = []

    def __call__(self, request: Request, /, *, started: bool, last: bool) -> Prompt | None:
        refuse_messages(request)
        text = self._text + (request.text or "")
        token_ids = self._token_ids + (request.token_ids or [])
        if text and token_ids:
            raise RequestError("this model takes all the pieces of a request as text, or all as token_ids.")
        prompt = None
        if last and (text.strip() or token_ids):
            prompt = self._prompter(attrs.evolve(request, text=text or None, token_ids=token_ids or None))
        # A piece that was refused leaves no trace.
        self._text = text
        self._token_ids = token_ids
        return prompt
