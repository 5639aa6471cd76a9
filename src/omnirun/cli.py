"""The command line."""

import argparse
import logging
import sys
from collections.abc import Sequence

import yaml

from omnirun.compose import compose, options
from omnirun.engine.assemble import meet_ranks
from omnirun.errors import ConfigError
from omnirun.tasks.bench import run_bench
from omnirun.tasks.generate import run_generate
from omnirun.tasks.job import Job
from omnirun.tasks.save_voice import run_save_voice
from omnirun.tasks.serve import run_serve
from omnirun.tasks.sweep import run_sweep
from omnirun.version import __version__

logger = logging.getLogger("omnirun")

_TASKS = {"generate": run_generate, "bench": run_bench, "serve": run_serve, "save_voice": run_save_voice}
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
  compile=...       auto, inductor, eager (starts at once, runs slower)
  task=...          generate, bench, serve, save_voice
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
    # Hydra's own flag is written `--cfg job`.
    overrides = [item for item in args.overrides if not (args.cfg and item == "job")]

    if "" not in sys.path:
        sys.path.append("")  # a `_target_` may be in the working folder, as under `python -m`

    handler, level = logging.StreamHandler(), logger.level
    handler.setFormatter(_Formatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        if args.multirun and not args.cfg:
            return run_sweep(overrides)
        composed = compose(overrides)
        if args.cfg:
            print(yaml.safe_dump(composed.tree, sort_keys=False, allow_unicode=True), end="")
            return 0
        job = Job.from_composed(composed)
        meet_ranks(job.engine)
        return _TASKS[job.task.name](job)
    except ConfigError as error:
        logger.error("%s", error)
        return 2
    except KeyboardInterrupt:
        logger.error("interrupted. Finished results are kept.")
        return 130
    except OSError as error:
        logger.error("%s. Finished results are kept.", error)
        return 3
    except Exception:
        logger.exception("the engine failed")
        return 3
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return prefix + super().format(record)
