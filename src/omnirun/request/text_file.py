"""A prompt that is a file."""

from omnirun.errors import RequestError
from omnirun.files import user_path

MAX_CHARACTERS = 5_000_000


def read_text_file(name: str) -> str:
    if not (path := user_path(name)).is_file():
        raise RequestError(f"text_file {name[:300]!r} is not a file. Give the path of a text file.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            if "\0" in (text := file.read(MAX_CHARACTERS + 1)):  # UTF-16 without a byte order mark
                raise UnicodeError
    except UnicodeError:
        raise RequestError(f"text_file {name!r} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise RequestError(f"text_file cannot be read: {error}") from None
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"text_file has more than {MAX_CHARACTERS:,} characters. Split it into several.")
    if not text.strip():
        raise RequestError(f"text_file {name!r} is empty. Write the text in it.")
    return text
