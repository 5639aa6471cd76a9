"""Fetches a checkpoint from the Hugging Face hub, or finds it in the hub's cache."""

import fnmatch
import functools
import json
import re
import time
from pathlib import Path
from typing import Any, cast

from omnirun.errors import ConfigError

_PROBE_TIMEOUT_S = 10

_WEIGHT_FILES = ["model*.safetensors", "speech_tokenizer/model*.safetensors"]
PICKLED_WEIGHTS = "pytorch_model.bin"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
POOLING_FILES = (
    "modules.json",
    "1_Pooling/config.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
)
# These are exact names, not patterns: offline, a cache that lacks any file that was asked for counts as incomplete.
_SMALL_FILES = [
    "config.json",
    ADAPTER_CONFIG,
    "generation_config.json",
    "preprocessor_config.json",
    "omnirun.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "speech_tokenizer/config.json",
    *POOLING_FILES,
]
_OLDER_TOKENIZER_FILES = ["vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json"]
_INDEX_FILES = ["model.safetensors.index.json", "speech_tokenizer/model.safetensors.index.json"]


def named_weights(folder: Path) -> str | None:
    """The file or index that config.json names in `transformers_weights`, as CSM's does.

    Such a repository also has a model.safetensors, which is in another library's layout.
    """
    try:
        name = json.loads((folder / "config.json").read_bytes()).get("transformers_weights")
    except (OSError, ValueError, AttributeError):  # whoever reads the config reports what is wrong with it
        return None
    if name is not None and not re.fullmatch(r"[\w.-]+\.safetensors(\.index\.json)?", str(name)):
        raise ConfigError(f"transformers_weights in {folder / 'config.json'} must name a safetensors file beside it.")
    return cast(str | None, name)


def weight_patterns(folder: Path) -> list[str]:
    """Glob patterns for the safetensors that are read."""
    name = named_weights(folder)
    return [f"{name.partition('.safetensors')[0]}*.safetensors"] if name else _WEIGHT_FILES


def download(
    repository: str,
    revision: str | None,
    *,
    with_weights: bool,
    may_be_pickled: bool = False,
    extra: tuple[str, ...] = (),
) -> Path:
    """Return the local folder of a hub repository, after downloading what it lacks. Raises ConfigError.

    `extra` are glob patterns for further files.
    One start looks a checkpoint up several times, so the answer is cached for the rest of the current minute.
    """
    return _download(repository, revision, with_weights, may_be_pickled, extra, int(time.monotonic() // 60))


@functools.lru_cache(16)
def _download(
    repository: str,
    revision: str | None,
    with_weights: bool,
    may_be_pickled: bool,
    extra: tuple[str, ...],
    _minute: int,
) -> Path:
    from huggingface_hub import model_info, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """A progress bar that appears only after a second, and so stays hidden when the files are cached."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options, delay=1)  # type: ignore[no-untyped-call]

    # One quick request shows whether the hub can be reached, where a download would retry for half a minute.
    # The hub's client lets its HTTP library's errors through, and that library varies, so any Exception is caught.
    probe_error = None
    listed = []  # the repository's files, if the hub has named them
    try:
        info = model_info(repository, revision=revision, timeout=_PROBE_TIMEOUT_S)
        listed = [file.rfilename for file in info.siblings or ()]
    except Exception as error:
        probe_error = error
    offline = probe_error is not None

    def fetch(patterns: list[str], revision: str | None) -> Path:
        options: dict[str, Any] = {"revision": revision, "local_files_only": offline, "tqdm_class": LateBar}
        try:
            return Path(str(snapshot_download(repository, allow_patterns=patterns, **options)))
        except Exception as error:
            raise ConfigError(_explain(probe_error or error, repository, revision)) from None

    # Asking by the branch's name records its commit for offline use. The other files come from that very commit.
    folder = fetch(_SMALL_FILES, revision)
    commit = folder.name

    def fetch_any(patterns: list[str]) -> None:
        """The hub's client prints a warning if it is asked only for files that the repository lacks."""
        if not listed or any(fnmatch.filter(listed, pattern) for pattern in patterns):
            fetch(patterns, commit)

    if extra:
        fetch_any(list(extra))
    if not (folder / "tokenizer.json").exists():
        fetch_any(_OLDER_TOKENIZER_FILES)
    if with_weights and (folder / ADAPTER_CONFIG).exists():  # as in transformers, its base is the one that it names
        fetch_any([ADAPTER_WEIGHTS])
    elif with_weights:
        name = named_weights(folder)
        patterns = weight_patterns(folder)
        fetch_any(([name] if name else _INDEX_FILES) + patterns)
        if may_be_pickled and not any(folder.glob(patterns[0])):
            patterns = [PICKLED_WEIGHTS]
            fetch_any(patterns)
        if not any(folder.glob(patterns[0])):
            raise ConfigError(_explain(probe_error, repository, revision))
    return folder


def _explain(error: Exception | None, repository: str, revision: str | None) -> str:
    """The message for a failed download. `error` is None if the hub answered, but had no safetensors to give."""
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    if error is None:
        return (
            f"'{repository}' has no safetensors weights, and no others are read. Load the checkpoint with "
            "transformers, call save_pretrained, and give that folder as model.path."
        )
    if isinstance(error, GatedRepoError):
        return (
            f"'{repository}' is gated. Accept its licence at https://huggingface.co/{repository}, "
            "then set HF_TOKEN to a token of that account, or run `hf auth login`."
        )
    if isinstance(error, RevisionNotFoundError):
        return f"'{repository}' has no revision '{revision}'. Set model.revision to one that it has."
    reason = str(error).strip().partition("\n")[0][:200]
    return (
        f"model.path '{repository}' is not a folder, and it could not be downloaded from the Hugging Face hub "
        f"({reason}). Check the name, the network and HF_TOKEN, or set model.path to a local copy."
    )
