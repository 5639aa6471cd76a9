"""Works out what a sweep's swept config groups bring, before Hydra starts the sweep.

Hydra first composes one config for the whole sweep, and leaves the swept overrides out of it. A key that a swept group
brings could then not be overridden. So that config is composed with each group's first option instead.
"""

import itertools
import re
from collections.abc import Sequence
from typing import cast

import attrs
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.types import RunMode
from omegaconf import DictConfig

from omnirun.config.compose import HYDRA_ERRORS, ConfigSource, compose_config, explained, initialized_hydra
from omnirun.config.overrides import hydra_key, split, written_key
from omnirun.config.part_groups import check_part_choices
from omnirun.config.tree import check_variables
from omnirun.errors import ConfigError


@attrs.frozen(kw_only=True)
class _Argument:
    """An override in Hydra's grammar, from the command line or from `hydra.sweeper.params`."""

    text: str
    key: str  # with its plus sign, which is how a sweeper tells that two arguments are for the same key
    choices: list[str]  # as overrides of one value each: every option of a group, and only the first of other values
    is_group: bool
    is_swept: bool
    is_hydras: bool


@attrs.frozen(kw_only=True)
class SweepPlan:
    """Hydra starts with `arguments`, and `apply` then gives its sweeper the real ones."""

    arguments: list[str]
    variants: list[DictConfig]  # a point's config for each combination of the swept groups' options
    _leading: list[str]
    _for_sweeper: list[str]

    def apply(self, config: DictConfig) -> None:
        config.hydra.overrides.task = self._for_sweeper
        config.hydra.overrides.hydra.extend(self._leading)  # Hydra puts these ahead of each point's own overrides.
        if params := config.hydra.sweeper.get("params"):
            config.hydra.sweeper.params = {hydra_key(key): value for key, value in params.items_ex(resolve=False)}


def plan_sweep(texts: Sequence[str], source: ConfigSource) -> SweepPlan:
    """`texts` are in Hydra's grammar. Raises ConfigError if an override is wrong for one of the swept options."""
    try:
        given = _parse(texts, source)
        sweeper = _hydra_settings(given, source).sweeper
        params = _parse([f"{hydra_key(key)}={value}" for key, value in (sweeper.get("params") or {}).items()], source)
    except HYDRA_ERRORS as error:
        raise explained(error, texts, source) from None

    leading = _leading_runner(given, params)
    by_key = {argument.key: argument for argument in (*leading, *params, *given)}
    combined = [argument for argument in by_key.values() if not (argument.is_hydras and argument.is_swept)]

    variants = _compose_variants(combined, source)
    first_options = [argument.choices[0] for argument in combined if argument.is_group and not argument.is_hydras]
    values = [argument.text for argument in given if argument.is_hydras or not argument.is_group]
    return SweepPlan(
        arguments=[*first_options, *values],
        variants=variants if any(argument.is_group and argument.is_swept for argument in combined) else [],
        leading=[argument.text for argument in leading],
        for_sweeper=[argument.text for argument in given if not argument.is_hydras and argument not in leading],
    )


def config_asks_for_a_sweep(texts: Sequence[str], source: ConfigSource) -> bool:
    """Whether a config file sets `hydra.mode`, which Hydra cannot tell when an override does not apply."""
    try:
        return bool(_hydra_settings(_parse(texts, source), source).mode == RunMode.MULTIRUN)
    except HYDRA_ERRORS:
        return False


def _parse(texts: Sequence[str], source: ConfigSource) -> list[_Argument]:
    search_path = [text for text in texts if split(text)[0] == "hydra.searchpath"]
    arguments = []
    with initialized_hydra(source, texts) as name:
        loader = GlobalHydra.instance().config_loader()
        for text, override in zip(texts, OverridesParser.create(loader).parse_overrides(list(texts)), strict=True):
            group = override.key_or_group
            may_be_group = "." not in group and not isinstance(override.value(), dict)
            is_group = may_be_group and bool(loader.get_group_options(group, config_name=name, overrides=search_path))
            argument = _Argument(
                text=text,
                key=override.get_key_element(),
                choices=_choices(override, is_group) if override.is_sweep_override() else [text],
                is_group=is_group,
                is_swept=override.is_sweep_override(),
                is_hydras=override.is_hydra_override(),
            )
            arguments.append(argument)
    return arguments


def _choices(override: Override, is_group: bool) -> list[str]:
    key = override.get_key_element()
    sweep = override.value()
    if isinstance(sweep, IntervalSweep):
        return [f"{key}={sweep.start}"]
    values = list(itertools.islice(override.sweep_string_iterator(), None if is_group else 1))
    if not values:
        raise ConfigError(f"the sweep has no points. Give {written_key(key)} at least one value.")
    return [f"{key}={value}" for value in values]


def _hydra_settings(given: Sequence[_Argument], source: ConfigSource) -> DictConfig:
    """Hydra's own settings. They may sweep further groups, without which some of the overrides do not apply."""
    usable = [argument for argument in given if not (argument.is_hydras and argument.is_swept)]
    try:
        config = compose_config([argument.choices[0] for argument in usable], source)
    except ConfigError:
        files = [argument for argument in usable if argument.is_group and "runner/" not in argument.key]
        settings = [argument for argument in usable if argument.is_hydras and not argument.is_group]
        config = compose_config([argument.choices[0] for argument in (*files, *settings)], source)
    return cast(DictConfig, config.hydra)


def _leading_runner(given: Sequence[_Argument], params: Sequence[_Argument]) -> list[_Argument]:
    """The choice of a runner, if a sweeper might move an experiment ahead of it.

    A later file wins, so the runner would undo that experiment's changes to its parts. A sweeper puts its `params`
    first, and Optuna also puts what is swept before what is fixed.
    """
    added = [argument for argument in given if argument.is_group and argument.key.startswith("+")]
    added_by_params = [argument.key for argument in params if argument.is_group and argument.key.startswith("+")]
    if not added or added[0].key != "+runner" or added[0].is_swept or "+runner" in added_by_params:
        return []
    may_move = added_by_params or any(argument.is_swept for argument in added)
    return added[:1] if may_move else []


def _compose_variants(arguments: Sequence[_Argument], source: ConfigSource) -> list[DictConfig]:
    variants = []
    refusals = []
    for point in itertools.product(*(argument.choices for argument in arguments)):
        try:
            variant = compose_config(point, source)
            check_part_choices(variant, variant.hydra)
        except ConfigError as error:
            options = [text for text, argument in zip(point, arguments, strict=True) if len(argument.choices) > 1]
            raise ConfigError(_naming_options(str(error), options)) from None
        variants.append(variant)
        try:
            check_variables(variant, variant.hydra, source.values)
        except ConfigError as error:
            refusals.append(error)
    if len(refusals) == len(variants):  # A variable has its use even if only one of the options refers to it.
        raise refusals[0]
    return variants


def _naming_options(message: str, options: Sequence[str]) -> str:
    """The message about one point of the sweep, which has these options of the swept groups."""
    if not options:
        return message
    written = [f"{written_key(key)}={name}" for key, _, name in (option.partition("=") for option in options)]
    message = f"with {' '.join(written)}: {message}"
    setting = re.search(r"unknown key '((?:\S+\.)?runner)\.(\w+)\.(\w+)'\. If", message)
    if setting and any(option.startswith(f"{setting[1]}/{setting[2]}=") for option in written):
        name = setting[3]
        message += f" To set it for one class alone, write `{name}: ${{{name}}}` in its file, and add +{name}=VALUE."
    return message
