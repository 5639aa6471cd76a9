"""A stand-in vocabulary, so that a preset with random weights takes text without a download."""


def encode_bytes(text: str) -> list[int]:
    return list(text.encode())


def decode_bytes(token_ids: list[int]) -> str:
    return bytes(token_id % 256 for token_id in token_ids).decode(errors="replace")
