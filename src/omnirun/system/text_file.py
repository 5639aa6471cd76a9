"""Reads the prompt of a request that gives a `text_file`."""

import io
import re

from omnirun.errors import RequestError
from omnirun.system.files import user_path
from omnirun.system.plain_text import NotTextError, markup_format, not_plain, text_lines

MAX_CHARACTERS = 5_000_000


def read_text_file(name: str, encoding: str | None) -> str:
    """Returns the text of a file. Raises RequestError if it is unreadable, binary, empty or too long."""
    path = user_path(name)
    if not path.is_file():
        raise RequestError(f"text_file {name[:300]!r} is not a file. Give the path of a text file.")
    text = io.StringIO()
    try:
        with path.open("rb") as file:
            for line in text_lines(file, str(path), encoding, "request.text_file_encoding", max_length=MAX_CHARACTERS):
                text.write(line)
                if text.tell() > MAX_CHARACTERS:
                    raise RequestError(f"text_file has more than {MAX_CHARACTERS:,} characters. Split it into several.")
    except NotTextError as error:
        raise RequestError(f"text_file {name!r} {error}") from None
    except OSError as error:
        raise RequestError(f"text_file cannot be read: {error}") from None
    if not text.getvalue().strip():
        raise RequestError(f"text_file {name!r} is empty. Write the text in it.")
    return text.getvalue()


def spoken_text(name: str, text: str) -> str:
    """Returns a file's text as a talker is to speak it. Raises RequestError if the text is markup.

    This is only for talkers. A language model gets the text as it is, markup included.
    """
    # Concatenated files keep their byte order marks. One after a sentence becomes a space, because the earlier file may
    # have ended without a newline.
    text = re.sub(r"(?<=[.!?])\ufeff", " ", text).replace("\ufeff", "")
    kind = markup_format(text)
    if kind and not (is_markdown(name) and kind == "HTML"):  # Markdown may well begin with an HTML tag
        raise RequestError(f"text_file {name!r} {not_plain(str(user_path(name)), kind)}")
    return text


def is_markdown(name: str) -> bool:
    return name.lower().endswith((".md", ".markdown"))
