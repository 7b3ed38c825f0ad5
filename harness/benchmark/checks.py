"""Check every dataset before any fitting, and report all their data issues in one error."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from msgspec import structs

from harness.config.suite import OPENML_PREFIX, format_suite_cell, read_suite_file
from harness.errors import AmbiguousInputError, InputError, Overrides
from harness.formatting import format_count, format_override
from harness.search.estimator_checks import check_algorithms
from harness.search.plan import SweepPlan, scope_overrides
from harness.search.problem import Problem
from harness.terminal import Terminal


def select_dataset(plan: SweepPlan, name: str, **changes: Any) -> SweepPlan:
    """Return `plan` for the dataset `name` alone, with `changes` applied to its config."""
    config = plan.sweep_config
    config = structs.replace(config, datasets={name: config.datasets[name]}, **changes)
    return replace(plan, sweep_config=config, with_commands=lambda error: error)


def check_datasets[T](
    plan: SweepPlan, terminal: Terminal, summarize: Callable[[Problem], T]
) -> dict[str, T]:
    """Load and check each dataset in turn, and try the algorithms' parameters on it.

    Args:
        plan: The sweep.
        terminal: Where to show the progress.
        summarize: Returns what to keep of a dataset, which is then freed.

    Returns:
        The result of `summarize`, by dataset.

    Raises:
        InputError: If any dataset is unusable. The message has each one's cause and resolutions.
    """
    names, summaries, errors = plan.dataset_names, {}, {}
    is_single = len(names) == 1 and not plan.sweep_config.suite  # its error needs no location
    for number, name in enumerate(names, 1):
        terminal.print_line(f"Checking dataset {number} of {len(names)}: {name}")
        try:
            problem = (plan if is_single else select_dataset(plan, name)).load_problem(name)
        except InputError as error:
            if is_single:
                raise
            errors[name] = error
            continue
        check_algorithms(plan.algorithms.values(), problem.dataset)
        summaries[name] = summarize(problem)
        del problem
    if errors:
        raise _build_error(plan, errors)
    return summaries


def _build_error(plan: SweepPlan, errors: dict[str, InputError]) -> AmbiguousInputError:
    config = plan.sweep_config
    line_numbers = {}
    if config.suite and not config.suite.startswith(OPENML_PREFIX):
        line_numbers = {name: row.line for name, row in read_suite_file(config.suite).items()}
    total = format_count(len(config.datasets), "dataset")
    lines = [f"Nothing was fitted: {len(errors)} of {total} cannot be used as given."]
    if line_numbers:
        lines.append("In the suite's file, a key data.KEY or cv.KEY is the column KEY.")
    else:
        lines.append("For one of several datasets, data.KEY is datasets.NAME.KEY.")
    first_resolutions: list[Overrides] = []
    for name, error in errors.items():
        location = f"{config.suite}, line {line_numbers[name]} ({name})" if line_numbers else name
        lines += ["", f"{location}: {error}"]
        if not (isinstance(error, AmbiguousInputError) and error.resolutions):
            continue
        scoped = [scope_overrides(name, resolution) for resolution in error.resolutions]
        first_resolutions.append(scoped[0])
        lines.append("Add one of these" + (" to its row (column=cell):" if line_numbers else ":"))
        for index, resolution in enumerate(error.resolutions):
            cells = [format_suite_cell(*item) for item in resolution.items()]
            if not line_numbers or None in cells:
                cells = [format_override(*item) for item in scoped[index].items()]
            label = f"  # {error.labels[index]}" if error.labels else ""
            lines.append(f"  {'  '.join(filter(None, cells))}{label}")
    if len(first_resolutions) < len(errors):
        return AmbiguousInputError("\n".join(lines))
    merged = {key: value for overrides in first_resolutions for key, value in overrides.items()}
    label = "The first choice for each dataset, as overrides"
    return plan.with_commands(AmbiguousInputError("\n".join(lines), [merged], [label]))
