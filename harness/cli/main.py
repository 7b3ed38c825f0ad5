"""Parse the arguments of `python -m harness`, and run a command.

Commands are imported on demand, so that `--help` and argument errors load no heavy library.
"""

import argparse
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple, NoReturn

from harness.benchmark import MANIFEST_NAME
from harness.config.catalog import (
    GROUPS,
    PACKAGED_CONF,
    list_config_files,
    resolve_config_directory,
)
from harness.errors import AmbiguousInputError, InputError, RunError, build_unknown_name_error
from harness.formatting import redact_credentials


class _Command(NamedTuple):
    handler: str  # MODULE:FUNCTION in harness.cli; it takes the arguments and returns the status
    paths: tuple[str, ...]  # the names of its positional arguments
    description: str


_COMMANDS = {
    "ui": _Command("ui:run", (), "open the MLflow UI on this machine [output=DIR] [port=N]"),
    "list": _Command(
        "results:list_sweeps", (), "list algorithms, datasets, presets and past sweeps [output=DIR]"
    ),
    "report": _Command(
        "results:rebuild_report", ("DIR",), "rebuild a sweep's report without fitting [figures=pdf]"
    ),
    "reproduce": _Command(
        "results:reproduce_sweep", ("DIR",), "refit a sweep, and check that every score matches"
    ),
    "diff": _Command("results:print_diff", ("A", "B"), "show what changed between two sweeps"),
    "predict": _Command(
        "predict:run", ("DIR", "FILE"), "predict FILE's rows [to=OUT.csv] [threshold=P|auto]"
    ),
    "evaluate": _Command(
        "evaluate:run",
        ("DIR", "FILE"),
        "score one or more DIRs on labelled rows [by=[COLUMN]] [to=OUT.csv]",
    ),
    "export": _Command(
        "export:run", ("DIR",), "export the recommended model, fitted on all rows, to MLflow"
    ),
    "publish": _Command("publish:run", ("DIR",), "log a sweep to MLflow [tracking.uri=URI]"),
}

_HELP = """\
Compare boosting algorithms over learning_rate and n_estimators, or tune their hyperparameters.

Usage: python -m harness [OPTION ...] [KEY=VALUE ...]

  python -m harness +sweep=lr_grid
  python -m harness +sweep=lr_grid 'datasets=[iris,diabetes]' 'algorithms=[scratch_gbm,xgboost]'
  python -m harness +sweep=tune data.path=churn.csv data.target=Churn
  python -m harness +sweep=benchmark suite=suite.csv
  python -m harness +sweep=quick algorithms.xgboost.params.gamma=1

Commands:
{commands}

Options:
  -h, --help             show this help
  -c, --cfg job          show the resolved config without fitting
  -p, --package KEY      with --cfg, show only this key
  -cd, --config-dir DIR  add your own sweep/, algorithms/ and datasets/ files
  -m, --multirun         run one sweep for each comma-separated value: -m seed=0,1

Config groups (+sweep=NAME, algorithms=[A,B], datasets=[A,B], executor=NAME):
{groups}

Config (override any key with KEY=VALUE; `--cfg job` shows every key):

{config}"""


def main(argv: Sequence[str]) -> int:
    """Run the command in `argv`, which excludes the program name.

    Returns:
        The exit status: 0 on success, 1 if a fit, tracking or I/O failed, 2 for invalid input,
        and 130 after an interrupt.
    """
    resume_hint = ""
    try:
        arguments = _parse_arguments(argv)
        if arguments.help:
            print(_format_help(arguments.config_dir), end="")
            return 0
        for directory in arguments.directories:
            if (directory / MANIFEST_NAME).is_file():
                return resolve_name("harness.cli.benchmark:run")(arguments, directory)
        if arguments.command:
            return resolve_name(f"harness.cli.{_COMMANDS[arguments.command].handler}")(arguments)
        resume_hint = " Finished fits are kept: the same command resumes."
        return resolve_name("harness.cli.sweep:run")(arguments)
    except AmbiguousInputError as error:
        print(redact_credentials(str(error)), file=sys.stderr)
        return 2
    except InputError as error:
        return _print_error(f"Error: {error}", 2)
    except RunError as error:
        return _print_error(f"Error: {error}", 1)
    except OSError as error:
        return _print_error(f"Error: {error}.{resume_hint}", 1)
    except KeyboardInterrupt:
        return _print_error(f"Interrupted.{resume_hint}", 130)


def _print_error(message: str, status: int) -> int:
    print(redact_credentials(" ".join(message.splitlines())), file=sys.stderr)
    return status


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See --help.")


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Return the options, `command` (empty for a sweep), its `directories`, and `overrides`."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    options = [
        parser.add_argument("-h", "--help", action="store_true"),
        parser.add_argument("-c", "--cfg", choices=["job"]),
        parser.add_argument("-p", "--package"),
        parser.add_argument("--resolve", action="store_true"),  # Hydra's; --cfg always resolves
        parser.add_argument("-cd", "--config-dir"),
        parser.add_argument("-m", "--multirun", action="store_true"),
        parser.add_argument("--port"),
    ]
    parsed, tokens = parser.parse_known_args(argv)
    if unknown := [token for token in tokens if token.startswith("-")]:
        names = (name for option in options for name in option.option_strings)
        raise build_unknown_name_error("option", unknown[0], names)
    parsed.config_dir = resolve_config_directory(parsed.config_dir) if parsed.config_dir else None
    parsed.command, parsed.directories = "", []
    if tokens and "=" not in tokens[0] and not tokens[0].startswith(("~", "+")):
        parsed.command = tokens.pop(0)
        if parsed.command not in _COMMANDS:
            raise build_unknown_name_error("command", parsed.command, _COMMANDS)
        expected = _COMMANDS[parsed.command].paths
        paths, tokens = tokens[: len(expected)], tokens[len(expected) :]
        path_count = sum("=" not in path or Path(path).exists() for path in paths)
        if path_count < len(expected) and not parsed.help:
            raise InputError(f"Usage: python -m harness {parsed.command} {' '.join(expected)}")
        parsed.directories = list(map(Path, paths))
    if parsed.port:
        tokens.append(f"port={parsed.port}")
    parsed.overrides = tokens
    return parsed


def _format_help(config_dir: Path | None) -> str:
    commands = [
        f"  {' '.join([name, *command.paths]):<18}{command.description}"
        for name, command in _COMMANDS.items()
    ]
    groups = [
        textwrap.fill(
            f"  {group}: {', '.join(list_config_files(group, config_dir))}",
            96,
            subsequent_indent="    ",
        )
        for group in GROUPS
    ]
    config = (PACKAGED_CONF / "config.yaml").read_text(encoding="utf-8").partition("\n\n")[2]
    return _HELP.format(commands="\n".join(commands), groups="\n".join(groups), config=config)
