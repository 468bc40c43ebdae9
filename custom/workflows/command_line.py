"""Catch mistakes on the command line that MONAI would accept in silence."""

import difflib
import inspect
import re
import sys
from collections.abc import Collection, Sequence
from typing import Any

import monai.bundle
from fire.parser import DefaultParseValue
from monai.bundle import ConfigParser

from custom.errors import InputError, show_errors_plainly

FLAG = re.compile(r"--?([A-Za-z_][^=]*)(?:=(.*))?", re.DOTALL)
MONAI_FLAGS = set(inspect.signature(monai.bundle.run).parameters) - {"override"}
BUNDLE_COMMAND = "monai.bundle.__main__"
LABEL_TRAINING = "monailabel.interfaces.utils.app"  # its status keeps 20 lines, so a traceback would hide the cause


def check_command_line() -> None:
    """Does nothing when a user's own program runs the config."""
    program = getattr(sys.modules["__main__"].__spec__, "name", "")
    if program in (BUNDLE_COMMAND, LABEL_TRAINING):
        show_errors_plainly()
    if program == BUNDLE_COMMAND:
        check_flags(sys.argv[1:])


def check_flags(arguments: Sequence[str]) -> None:
    flags = {
        match[1].replace("-", "_"): match[2] or following
        for match, following in zip(map(FLAG.fullmatch, arguments), [*arguments[1:], ""], strict=True)
        if match
    }
    if "tracking" in flags:
        raise InputError("--tracking would copy your paths into MLflow. Remove it: training is tracked already.")
    if "config_file" in flags:
        known = {*ConfigParser.load_config_files(DefaultParseValue(flags["config_file"])), *MONAI_FLAGS, "_meta_"}
        for flag in flags:
            check_known(re.split("#|::", flag)[0], known)


def check_known(name: str, known: Collection[str]) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        advice = f"Did you mean --{close[0]}?" if close else "The settings are at the top of the config file."
        raise InputError(f"There is no setting --{name}. {advice}")


def choice(flag: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise InputError(f"--{flag} cannot be {value!r}. Choose from: {', '.join(options)}.")
    return value
