"""Fetches a checkpoint from the Hugging Face hub, or finds it in the hub's cache."""

from pathlib import Path
from typing import Any

from omnirun.errors import ConfigError

WEIGHT_FILES = ["model*.safetensors", "speech_tokenizer/model*.safetensors"]
# Each is named in full. Offline, a cache that lacks any file that was asked for counts as incomplete.
_SMALL_FILES = [
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "omnirun.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "speech_tokenizer/config.json",
]
_OLDER_TOKENIZER_FILES = ["vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json"]
_INDEX_FILES = ["model.safetensors.index.json", "speech_tokenizer/model.safetensors.index.json"]


def download(repository: str, revision: str | None, *, with_weights: bool) -> Path:
    folder = _snapshot(repository, revision, _SMALL_FILES)
    rest = [] if (folder / "tokenizer.json").exists() else _OLDER_TOKENIZER_FILES
    if with_weights:
        rest = [*rest, *_INDEX_FILES, *WEIGHT_FILES]
    if rest:
        folder = _snapshot(repository, folder.name, rest)  # by its commit, so that a branch cannot move meanwhile
    if with_weights and not any(folder.glob(WEIGHT_FILES[0])):
        raise ConfigError(
            f"'{repository}' has no model.safetensors on the hub or in its cache, and only safetensors weights are "
            "read. Load the checkpoint with transformers, call save_pretrained, and give that folder as model.path."
        )
    return folder


def _snapshot(repository: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """Stays hidden when the files are cached."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options, delay=1)  # type: ignore[no-untyped-call]

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns, tqdm_class=LateBar))
    except GatedRepoError:
        raise ConfigError(
            f"'{repository}' is gated. Accept its licence at https://huggingface.co/{repository}, "
            "then set HF_TOKEN to a token of that account, or run `hf auth login`."
        ) from None
    except RevisionNotFoundError:
        raise ConfigError(f"'{repository}' has no revision '{revision}'. Set model.revision to one it has.") from None
    except Exception as error:  # the hub client lets its HTTP library's errors through, and that library varies
        reason = str(error).strip().partition("\n")[0][:200]
        raise ConfigError(
            f"model.path '{repository}' is not a folder, and it could not be downloaded from the Hugging Face hub "
            f"({reason}). Check the name, the network and HF_TOKEN, or set model.path to a local copy."
        ) from None
