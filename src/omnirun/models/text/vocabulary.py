"""A text model's tokenizer, its chat template, and grammars over its tokens."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

import attrs

from omnirun.models.loading.checkpoint import Checkpoint
from omnirun.models.text.byte_tokenizer import decode_bytes, encode_bytes
from omnirun.models.text.chat_template import ChatTemplate
from omnirun.models.text.grammar import Grammars
from omnirun.models.text.tokenizer_files import read_tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# Where a grammar allows all the tokens that match a slice, llguidance takes them at once and does not try each. Its own
# slices suit the strings of JSON. Most tokens are plain words, so these two do the same for a regex's class of letters.
_WORD_SLICES = "[a-z ]{1,20}", "[a-zA-Z ]{1,20}"


@attrs.frozen(kw_only=True)
class Vocabulary:
    """Converts between a text model's tokens and text. `load_vocabulary` makes one from a checkpoint.

    encode: Tokenizes a whole prompt, and adds the special tokens that the tokenizer adds, such as BOS.
    encode_plain: Tokenizes text and adds nothing. It is for rendered chats and for parts of a prompt.
    decode: Turns token ids into text, leaving out special tokens.
    spell: Does the same, but writes out special tokens too.
    added_tokens: The ids of the tokens that the tokenizer never splits, by their text. The special ones are among them.
    eos_token_ids: The tokens that end an answer: those that the configs name, and the tokenizer's own.
    render_chat: Applies the chat template to messages, up to where the assistant's answer begins. None if the model
        has no template.
    grammar_tokenizer: Returns the tokenizer in llguidance's form, and is called only when that is needed. If it is
        None, requests with a JSON schema or a regex are refused.
    """

    encode: Callable[[str], list[int]]
    encode_plain: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]
    spell: Callable[[list[int]], str]
    added_tokens: Mapping[str, int]
    eos_token_ids: frozenset[int]
    render_chat: ChatTemplate | None
    grammar_tokenizer: "Callable[[], LLTokenizer] | None"

    @functools.cached_property
    def grammars(self) -> Grammars:
        """Builds and caches the grammars over these tokens."""
        return Grammars(self.grammar_tokenizer, self.added_tokens)

    @functools.cached_property
    def _special_ids(self) -> frozenset[int]:
        return frozenset(token_id for token_id in self.added_tokens.values() if not self.decode([token_id]))

    def decoder_keeping(self, marks: Iterable[str]) -> Callable[[list[int]], str]:
        """A function like `decode`, which writes out these marks even where they are special tokens."""
        skipped = self._special_ids - {self.added_tokens.get(mark) for mark in marks}
        return lambda token_ids: self.spell([token_id for token_id in token_ids if token_id not in skipped])

    def token_bytes(self, token_id: int) -> bytes:
        """One token's UTF-8 bytes. They may be only part of a character, which `decode` cannot show."""
        if self.grammar_tokenizer is None:
            return self.decode([token_id]).encode()
        return self.grammar_tokenizer().decode_bytes([token_id])


def load_vocabulary(checkpoint: Checkpoint, size: int, eos_token_ids: frozenset[int]) -> Vocabulary | None:
    """Read the tokenizer of a model with `size` logits. Returns None if the checkpoint has no tokenizer files.

    A preset with random weights has no folder, and gets a vocabulary of bytes.
    """
    folder = checkpoint.tokenizer_folder
    if folder is None:
        return Vocabulary(
            encode=encode_bytes,
            encode_plain=encode_bytes,
            decode=decode_bytes,
            spell=decode_bytes,
            added_tokens={},
            eos_token_ids=eos_token_ids,
            render_chat=None,
            grammar_tokenizer=None,
        )
    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        return None
    files = read_tokenizer(checkpoint, folder)
    tokenizer = files.tokenizer
    # A fine-tune's configs often still name the base model's EOS, while its turns end with the tokenizer's.
    own_eos = tokenizer.token_to_id(files.special_tokens.get("eos_token", ""))
    if own_eos is not None and own_eos < size:
        eos_token_ids |= {own_eos}

    @functools.cache
    def grammar_tokenizer() -> "LLTokenizer":
        from llguidance import LLTokenizer

        n_vocab = max(size, tokenizer.get_vocab_size())
        slices = [*LLTokenizer.general_slices(), *_WORD_SLICES]
        return LLTokenizer(tokenizer.to_str(), n_vocab=n_vocab, eos_token=sorted(eos_token_ids), slices=slices)

    # The tokenizer's `encode_batch` releases the GIL, and its `encode` does not.
    def encode(text: str) -> list[int]:
        [encoding] = tokenizer.encode_batch([text])
        token_ids: list[int] = encoding.ids
        # A chat that the caller has rendered may begin with BOS already. The tokenizer's second one is then dropped.
        is_doubled = len(token_ids) > 1 and token_ids[0] == token_ids[1] and encoding.sequence_ids[:2] == [None, 0]
        return token_ids[1:] if is_doubled else token_ids

    return Vocabulary(
        encode=encode,
        encode_plain=lambda text: tokenizer.encode_batch([text], add_special_tokens=False)[0].ids,
        eos_token_ids=eos_token_ids,
        decode=lambda token_ids: tokenizer.decode(token_ids, skip_special_tokens=True),
        spell=lambda token_ids: tokenizer.decode(token_ids, skip_special_tokens=False),
        added_tokens={token.content: token_id for token_id, token in tokenizer.get_added_tokens_decoder().items()},
        render_chat=files.chat_template,
        grammar_tokenizer=grammar_tokenizer if eos_token_ids else None,
    )
