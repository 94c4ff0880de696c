"""Flags that are given as keys with values, as in a suite file or in a call of `assert_matches`."""

from collections.abc import Iterable, Mapping
from typing import Any

import click

from trt_minimize.config.flags import GROUPS
from trt_minimize.errors import InputError, unknown


def keys_of(groups: Iterable[str]) -> dict[str, click.Option]:
    """A flag has two keys: its own name with `_` for `-`, and the name that it has in `Settings`."""
    flags = (flag for group in groups for flag in GROUPS[group])
    return {key: flag for flag in flags for key in (flag.opts[-1][2:].replace("-", "_"), flag.name or "")}


def as_flags(*tables: Mapping[str, Any]) -> dict[str, Any]:
    """The value of every flag, as the command would have it. A later table adds to a flag that is repeatable."""
    known = keys_of(GROUPS)
    for key in (key for table in tables for key in table if key not in known):
        raise unknown("setting", key, known)
    words = [word for table in tables for key, value in table.items() for word in _words(known[key], key, value)]
    try:
        return click.Command("hunt", params=list(dict.fromkeys(known.values()))).make_context("hunt", words).params
    except click.ClickException as error:
        raise InputError(error.format_message()) from error


def _words(flag: click.Option, key: str, value: Any) -> list[str]:
    if flag.is_flag:
        if not isinstance(value, bool):
            raise InputError(f"{key} must be true or false, not {value!r}.")
        return flag.opts[:1] if value else []
    if isinstance(value, dict) and flag.multiple:
        value = [f"{name}={item!r}" if flag.name == "options" else f"{name}={item}" for name, item in value.items()]
    if isinstance(value, list | tuple | dict) and not flag.multiple:
        raise InputError(f"{key} takes one value, not {value!r}.")
    return [f"{flag.opts[0]}={item}" for item in listed(value) if item is not None]


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
