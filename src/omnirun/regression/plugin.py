"""The gate's options. Every pytest run loads this module, so it imports the rest only for `--against`."""

import math
import os

import pytest


def pytest_addoption(parser: "pytest.Parser") -> None:
    group = parser.getgroup("omnirun", "omnirun's regression gate")
    group.addoption(
        "--against",
        metavar="REF",
        help="Time each benchmark at this git ref and in the working tree, in turns, and fail those that got slower.",
    )
    group.addoption(
        "--against-limit",
        metavar="RATIO",
        type=float,
        default=1.12,
        help="The largest ratio of the working tree's time to the ref's that passes. Default: %(default)s",
    )
    group.addoption(
        "--against-timeout",
        metavar="SECONDS",
        type=float,
        default=900,
        help="How long either side may take to start, to set a test up, or to finish a turn. Default: %(default)s",
    )


def pytest_configure(config: "pytest.Config") -> None:
    if config.option.against is None or config.option.help:
        return
    _check_options(config)
    from omnirun.regression.gate import Gate

    config.pluginmanager.register(Gate(config))


def _check_options(config: "pytest.Config") -> None:
    option = config.option
    if not hasattr(option, "benchmark_skip"):
        raise pytest.UsageError("--against needs pytest-benchmark: pip install pytest-benchmark")
    if option.benchmark_skip or (option.benchmark_disable and not option.benchmark_enable):
        raise pytest.UsageError("--against has nothing to time with --benchmark-skip or --benchmark-disable.")
    if config.getoption("dist", "no") != "no":
        raise pytest.UsageError("--against cannot time tests that run in parallel. Add -n 0.")
    if not 1 < option.against_limit < math.inf:
        raise pytest.UsageError("--against-limit is a ratio of times above 1. To allow 20% more time, give 1.2.")
    if not option.against_timeout > 0:
        raise pytest.UsageError("--against-timeout must be a positive number of seconds.")
    if os.name != "posix":
        raise pytest.UsageError("--against needs Linux or macOS.")
