"""The default command: run a sweep, or one for each combination of values under `-m`."""

import re
import shlex
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from harness.config.composition import compose_config, expand_multirun
from harness.config.schema import RUN_KEYS, SweepConfig
from harness.config.validation import build_sweep_config
from harness.errors import AmbiguousInputError, Overrides, build_unknown_name_error
from harness.formatting import format_override, redact_credentials


def run(arguments: Namespace) -> int:
    """Run the sweeps that `arguments` describes, and return the highest exit status."""
    jobs = [arguments.overrides]
    if arguments.multirun:
        jobs = expand_multirun(arguments.overrides, arguments.config_dir)
    # Validate every job first, so that an error in the last one does not surface hours later.
    configs = [build_sweep_config(compose_config(job, arguments.config_dir)) for job in jobs]
    if arguments.cfg:
        print("---\n".join(_format_config(config, arguments.package) for config in configs), end="")
        return 0
    if len(jobs) == 1:
        return _run_job(configs[0], arguments, jobs[0])

    from harness.search.plan import SweepPlan

    for job, config in zip(jobs[1:], configs[1:], strict=True):
        next(SweepPlan(config, with_commands=_create_command_adder(arguments, job)).iter_problems())
    statuses = []
    for number, (job, config) in enumerate(zip(jobs, configs, strict=True), start=1):
        varied = [override for override in job if any(override not in other for other in jobs)]
        print(f"\nSweep {number} of {len(jobs)}: {redact_credentials(' '.join(varied))}")
        statuses.append(_run_job(config, arguments, job))
    return max(statuses)


def _run_job(config: SweepConfig, arguments: Namespace, job: list[str]) -> int:
    from harness.tracking.destination import Destination
    from harness.tracking.process import TrackingProcess

    destination = Destination.from_config(
        config.output, config.tracking.uri, config.tracking.artifact_root
    )
    with closing(TrackingProcess(destination)) as tracking:
        # These load while the tracking process imports MLflow.
        from harness.benchmark.results import Benchmark
        from harness.benchmark.run import run_plan
        from harness.report.commands import build_predict_command
        from harness.search.plan import SweepPlan
        from harness.terminal import Terminal

        plan = SweepPlan(config, with_commands=_create_command_adder(arguments, job))
        terminal = Terminal()
        recorded_arguments = _select_recorded_arguments(job, arguments.config_dir)
        outcome = run_plan(plan, tracking, terminal, recorded_arguments)
    results = outcome.results
    directory = results.folder if isinstance(results, Benchmark) else results.directory
    if not isinstance(results, Benchmark) and len(results.predictions):
        dataset = next(iter(results.manifest.datasets))
        command = build_predict_command(results.manifest, dataset, str(directory))
        terminal.print_line(f"\nTo predict new rows: {command.text}")
    terminal.print_line(f"\nReport: {directory / 'report.html'}")
    if not outcome.tracking_error:
        terminal.print_line(f"MLflow: {destination.get_ui_url(outcome.link)}")
    problems = outcome.list_warnings()
    for problem in problems:
        terminal.warn(problem)
    return 1 if problems else 0


def _create_command_adder(
    arguments: Namespace, job: list[str]
) -> Callable[[AmbiguousInputError], AmbiguousInputError]:
    """Return a function that appends the full command for each resolution to an error."""
    options = _format_config_dir_option(arguments.config_dir)
    varied_keys = [_get_key(override) for override in arguments.overrides if override not in job]
    # One resolution serves a whole multirun, unless its sweeps may have different data.
    if varied_keys and not any(key.startswith(("data", "sweep", "cv")) for key in varied_keys):
        options, job = [*options, "-m"], arguments.overrides

    def format_command(resolution: Overrides) -> str:
        kept = [*options, *(override for override in job if _get_key(override) not in resolution)]
        added = (format_override(key, value) for key, value in resolution.items())
        return " ".join(["python -m harness", *map(shlex.quote, kept), *added])

    return lambda error: error.with_commands(format_command)


def _select_recorded_arguments(job: list[str], config_dir: Path | None) -> list[str]:
    """Return the arguments that affect the results. The others may contain credentials."""
    kept = [
        override for override in job if re.split("[.@/]", _get_key(override))[0] not in RUN_KEYS
    ]
    return [*_format_config_dir_option(config_dir), *kept]


def _format_config_dir_option(config_dir: Path | None) -> list[str]:
    return ["--config-dir", str(config_dir)] if config_dir else []


def _get_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _format_config(config: SweepConfig, package: str | None) -> str:
    values: Any = msgspec.to_builtins(config.redact_credentials())
    for key in package.split(".") if package else []:
        if not isinstance(values, dict) or key not in values:
            raise build_unknown_name_error("key", key, values if isinstance(values, dict) else [])
        values = values[key]
    return msgspec.yaml.encode(values).decode()
