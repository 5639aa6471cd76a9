"""The command line. Each step imports what it needs, so that help and config errors do not wait for torch."""

import argparse
import contextlib
import gc
import logging
import pkgutil
import sys
from collections.abc import Iterator, Sequence

from omnirun.errors import ConfigError
from omnirun.presets import options
from omnirun.version import __version__

logger = logging.getLogger("omnirun")

_GUIDE = """\
runners:
  +runner=ar        a language model: text, tokens and hidden states (default: SmolLM2-135M-Instruct)
  +runner=ar_mtp    a speech model: audio and codes (default: the bundled demo voice, offline)
  +runner=omni      the first speaks its answer through the second (stages.thinker.model=, stages.talker.model=)

examples:
  omnirun +runner=ar_mtp
  omnirun +runner=ar_mtp model=qwen3_tts_0_6b text="Hello, it's me." request.voice=ryan
  omnirun +runner=ar_mtp model=qwen3_tts_0_6b_base request.ref_audio=me.wav request.text_file=book.txt
  omnirun +runner=ar_mtp task=save_voice request.voice=me request.ref_audio=me.wav request.ref_text="What it says."
  omnirun +runner=ar text="Why is the sky blue?" 'request.export=[hidden]'
  omnirun +runner=ar model.path=Qwen/Qwen3-0.6B input=prompts.jsonl output=out
  omnirun +runner=ar text="Is the sky blue?" 'request.regex=Yes|No' request.logprobs=2
  omnirun +runner=omni text="Why is the sky blue?"
  omnirun +runner=ar_mtp task=serve server.port=8000
  omnirun -m +runner=ar_mtp task=bench compile=eager,inductor bench.concurrency=1,8

common keys (--cfg shows them all, with their values):
  text=...          one request; taken literally, commas and quotes included
  input=FILE        many requests: .txt (one a line), .jsonl, a Seed-TTS .lst, or - for standard input
  output=DIR        the result folder; the same command resumes it, overwrite=true starts afresh
  model=PRESET      {models}
  model.path=...    any supported hub id or folder: Llama, Qwen2, Qwen3, Qwen3-MoE, Qwen3-TTS, Qwen3-Omni
  model.dtype=...   auto, float32, bfloat16, float16
  model.quantize=.. int8 or int4: faster on a CPU, at some cost in quality
  device=...        auto, cpu, cuda, cuda:1
  compile=...       auto, inductor, eager (needs no compiler, runs slower)
  threads=N         the most CPU threads to use
  task=...          generate, bench, serve, save_voice, warm_up (only compiles, for later starts)
  request.FIELD=... a default for every request: max_tokens, temperature, top_k, top_p, seed, stop,
                    logprobs, json_schema, regex, voice, language, instructions, export, ...

exit status: 0 done; 1 some requests failed; 2 bad config or checkpoint; 3 a write or the engine failed; 130 Ctrl-C
"""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="omnirun",
        usage="%(prog)s [-m] +runner=NAME [key=value ...]",
        description="Run a language model or a speech model. Arguments are Hydra overrides.",
        epilog=_GUIDE.format(models=("\n" + " " * 20).join(options("model"))),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep comma-separated values, then compare")
    parser.add_argument("-c", "--cfg", action="store_true", help="print the composed config instead of running")
    parser.add_argument("--version", action="version", version=__version__)
    args = parser.parse_intermixed_args(argv)
    overrides = args.overrides
    if args.cfg:
        # Accept Hydra's own spelling, `--cfg job`.
        overrides = [override for override in overrides if override != "job"]

    if "" not in sys.path:
        sys.path.append("")  # Let a `_target_` name a module in the working folder, as `python -m` does.

    previous_level = logger.level
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        return _run(overrides, sweep=args.multirun, print_config=args.cfg)
    except ConfigError as error:
        logger.error("%s", error)
        return 2
    except KeyboardInterrupt as error:
        logger.error("interrupted.%s", _notes(error))
        return 130
    except OSError as error:
        logger.error("%s.%s", error, _notes(error))
        return 3
    except Exception:
        logger.exception("the engine failed")
        return 3
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def _notes(error: BaseException) -> str:
    """The notes on an error. A job that stops early adds one to say that its results are kept, after checking them."""
    return "".join(f" {note}" for note in getattr(error, "__notes__", ()))


def _run(overrides: list[str], *, sweep: bool, print_config: bool) -> int:
    if sweep and not print_config:
        from omnirun.tasks.sweep import run_sweep

        return run_sweep(overrides)

    with _gc_paused_for_imports():
        from omnirun.compose import compose

        composed = compose(overrides)
        if print_config:
            import yaml

            print(yaml.safe_dump(composed.tree, sort_keys=False, allow_unicode=True), end="")
            return 0

        from omnirun.engine.startup.assemble import meet_ranks
        from omnirun.tasks.job import Job

    job = Job.from_composed(composed)
    meet_ranks(job.engine)
    run_task = pkgutil.resolve_name(f"omnirun.tasks.{job.task.name}:run_{job.task.name}")
    return int(run_task(job))


@contextlib.contextmanager
def _gc_paused_for_imports() -> Iterator[None]:
    """Importing torch makes many long-lived objects, which the garbage collector would scan over and over."""
    if "torch" in sys.modules or not gc.isenabled():  # Another program is calling `main`, so leave its collector alone.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class _Formatter(logging.Formatter):
    """Prefixes warnings and errors with their level, and prints other messages as they are."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return prefix + super().format(record)
