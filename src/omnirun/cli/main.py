"""The command line. Each step imports what it needs, so that help and config errors do not wait for torch."""

import argparse
import contextlib
import gc
import logging
import sys
from collections.abc import Iterator, Sequence

from omnirun.config.presets import options
from omnirun.errors import ConfigError
from omnirun.version import __version__

logger = logging.getLogger("omnirun")

_GUIDE = """\
runners:
  +runner=ar        a language model: text, tokens and hidden states (default: SmolLM2-135M-Instruct)
  +runner=ar_mtp    a speech model: audio and codes (default: the bundled demo voice, offline)
  +runner=omni      the first speaks its answer through the second (stages.thinker.model=, stages.talker.model=)

examples:
  omnirun +runner=ar_mtp
  omnirun +runner=ar_mtp text="Hello. Goodbye." output_file=hello.mp3 request.subtitles=srt
  omnirun +runner=ar_mtp model=qwen3_tts_0_6b text="Hello, it's me." request.voice=ryan
  omnirun +runner=ar_mtp model=qwen3_tts_0_6b_base request.ref_audio=me.wav request.text_file=book.txt
  omnirun +runner=ar_mtp task=save_voice request.voice=me request.ref_audio=me.wav request.ref_text="What it says."
  omnirun +runner=ar text="Why is the sky blue?" 'request.export=[hidden]'
  omnirun +runner=ar model.path=Qwen/Qwen3-0.6B input=prompts.jsonl output=out
  omnirun +runner=ar text="Is the sky blue?" 'request.regex=Yes|No' request.logprobs=2
  omnirun +runner=omni text="Why is the sky blue?"
  omnirun +runner=ar_mtp task=serve server.port=8000
  omnirun -m +runner=ar_mtp task=bench compile=eager,inductor bench.concurrency=1,8

your own config files, and Hydra's plugins:
  --config-dir conf +experiment=mine
  -m --config-dir conf +runner=ar_mtp runner/sampler=gumbel,mine task=bench
  -m +runner=ar task=bench hydra/launcher=joblib hydra/sweeper=optuna 'threads=range(1,9)'

common keys (--cfg shows them all, with their values):
  text=...          one request; taken literally, commas and quotes included
  input=FILE        many requests: .txt (one a line), .jsonl, .json, .csv, .tsv, .xlsx, .parquet, .lst, or - for a pipe
  output=DIR        the result folder; the same command resumes it, overwrite=true starts afresh
  output_file=FILE  one request's audio and no folder: .wav, .flac, .mp3, .opus, or - for WAV on standard output
  model=PRESET      {models}
  model.path=...    any supported hub id or folder: most language models, a LoRA adapter, Qwen3-TTS, Qwen3-Omni, CSM
  model.dtype=...   auto, float32, bfloat16, float16
  model.quantize=.. int8 or int4: faster on a CPU, at some cost in quality
  device=...        auto, cpu, cuda, cuda:1
  compile=...       auto, inductor, eager (needs no compiler, runs slower)
  threads=N         the most CPU threads to use
  task=...          generate, bench, profile, serve, save_voice, warm_up (only compiles, for later starts)
  +quality.NAME._target_=...  score each result, as with omnirun.quality.word_error_rate
  request.FIELD=... a default for every request: max_tokens, temperature, top_k, top_p, seed, stop,
                    logprobs, json_schema, regex, voice, language, instructions, speed, subtitles, export, ...

exit status: 0 done; 1 a request or score failed; 2 bad config or checkpoint; 3 a write or the engine failed; 130 Ctrl-C
"""


_CFG_KINDS = "job", "hydra", "all"
_INFO_KINDS = "all", "config", "defaults", "defaults-tree", "plugins", "searchpath"


def _parser() -> argparse.ArgumentParser:
    """Hydra has the same flags, apart from --rerun. They are read here first, so that --help need not import it."""
    parser = argparse.ArgumentParser(
        prog="omnirun",
        usage="%(prog)s [-m] +runner=NAME [key=value ...]",
        description="Run a language model or a speech model. This is a Hydra app, and arguments are its overrides.",
        epilog=_GUIDE.format(models=("\n" + " " * 20).join(options("model"))),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("overrides", nargs="*", help=argparse.SUPPRESS)
    add("-m", "--multirun", action="store_true", help="sweep comma-separated values, then compare")
    add("-cd", "--config-dir", "-cp", "--config-path", metavar="DIR", help="a folder of your own config files")
    primary = parser.add_mutually_exclusive_group()
    primary.add_argument("-cn", "--config-name", metavar="NAME", default="config", help="the file there to start from")
    primary.add_argument("--rerun", metavar="FOLDER", help="start from the config that a result folder holds")
    add("-c", "--cfg", action="store_true", help=f"print the config; with {', '.join(_CFG_KINDS)}, as Hydra does")
    add("--resolve", action="store_true", help="with --cfg job: resolve interpolations")
    add("-p", "--package", metavar="KEY", help="with --cfg: print only this part")
    add("-i", "--info", action="store_true", help=f"print Hydra's account of {', '.join(_INFO_KINDS[1:])}")
    add("--hydra-help", action="store_true", help="print Hydra's own help")
    add("--version", action="version", version=__version__)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_intermixed_args(argv)
    if "" not in sys.path:
        sys.path.append("")  # Let a `_target_` name a module in the working folder, as `python -m` does.

    previous_level = logger.level
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        return _run(args)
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


def _run(args: argparse.Namespace) -> int:
    with contextlib.ExitStack() as importing:
        importing.enter_context(_gc_paused_for_imports())
        from omnirun.cli.app import run_app
        from omnirun.config.compose import ConfigSource, compose
        from omnirun.jobs.store import saved_config
        from omnirun.system.files import user_path

        source = ConfigSource(
            directory=user_path(args.config_dir) if args.config_dir else None,
            name=args.config_name,
            values=saved_config.read(user_path(args.rerun)) if args.rerun else None,
        )
        overrides, flags = _hydra_flags(args)
        if args.cfg and not any(flag.startswith("--cfg") for flag in flags):
            import yaml

            print(yaml.safe_dump(compose(overrides, source), sort_keys=False, allow_unicode=True), end="")
            return 0
        return run_app(flags, overrides, source, imports_done=importing.close)


def _hydra_flags(args: argparse.Namespace) -> tuple[list[str], list[str]]:
    """The overrides, and the flags for Hydra. The word that may follow --cfg or --info comes among the overrides."""
    kinds = _CFG_KINDS if args.cfg else _INFO_KINDS if args.info else ()
    kind = next((word for word in args.overrides if word in kinds), None)
    wanted = {
        f"--cfg={kind or 'job'}": args.cfg and (kind or args.package),
        f"--info={kind or 'all'}": args.info,
        f"--package={args.package}": args.package,
        "--resolve": args.resolve,
        "--hydra-help": args.hydra_help,
        "--multirun": args.multirun and not (args.cfg or args.info),
    }
    if (args.package or args.resolve) and not args.cfg:
        raise ConfigError("--package and --resolve say how the config is printed. Add --cfg job.")
    return [word for word in args.overrides if word != kind], [flag for flag, is_set in wanted.items() if is_set]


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
