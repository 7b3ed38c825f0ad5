"""The exceptions that the command line turns into a message and an exit status."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from harness.formatting import format_list

Overrides = Mapping[str, Any]  # values by dotted key, such as {"data.drop": ["id"]}

_MIN_TYPO_SIMILARITY = 0.7  # difflib's ratio between a name and its misspelling
_MAX_CHOICES = 30


class InputError(ValueError):
    """Invalid user input (exit status 2). The message names the cause and the fix."""

    @property
    def cause(self) -> str:
        """The message, without any commands that follow it."""
        return str(self).partition("\n\n")[0]


class AmbiguousInputError(InputError):
    """The data has several interpretations, and the user must choose one.

    Attributes:
        resolutions: The overrides that select each interpretation, the most conservative first.
        labels: A description of each resolution; may be empty.
    """

    def __init__(
        self, message: str, resolutions: Sequence[Overrides] = (), labels: Sequence[str] = ()
    ) -> None:
        super().__init__(message)
        self.resolutions, self.labels = list(resolutions), list(labels)

    def with_commands(self, format_command: Callable[[Overrides], str]) -> AmbiguousInputError:
        """Return a copy whose message ends with `format_command` of each resolution."""
        lines = [str(self), "", "Run the command that applies to your data:"]
        for index, resolution in enumerate(self.resolutions):
            if self.labels:
                lines += ["", f"# {self.labels[index]}"]
            lines.append(format_command(resolution))
        return AmbiguousInputError("\n".join(lines), self.resolutions, self.labels)


class RunError(RuntimeError):
    """A failure despite valid input (exit status 1)."""


def find_closest_match(name: str, choices: Iterable[str], min_similarity: float = 0) -> str:
    """Return the choice closest to `name` ignoring case, or "" if none has `min_similarity`."""
    by_folded = {choice.casefold(): choice for choice in choices}
    matches = get_close_matches(name.casefold(), by_folded, n=1, cutoff=min_similarity)
    return by_folded[matches[0]] if matches else ""


def format_suggestion(
    name: str, choices: Iterable[str], min_similarity: float = _MIN_TYPO_SIMILARITY
) -> str:
    """Return " Did you mean ...?" if one of `choices` is close to `name`, else an empty string."""
    names = list(choices)
    prefix = _find_common_key_prefix([name, *names])
    match = find_closest_match(
        name.removeprefix(prefix), (n.removeprefix(prefix) for n in names), min_similarity
    )
    return f" Did you mean {prefix + match!r}?" if match else ""


def build_unknown_name_error(
    kind: str, name: str, choices: Iterable[str], min_similarity: float = _MIN_TYPO_SIMILARITY
) -> InputError:
    """Return the error for a `name` that is not among `choices`; `kind` is the noun for it."""
    names = list(dict.fromkeys(choices))
    prefix = _find_common_key_prefix([name, *names])
    shown = [choice.removeprefix(prefix) for choice in names]
    if len(shown) > _MAX_CHOICES:  # closest first, since the list is truncated
        shown = get_close_matches(name.removeprefix(prefix), shown, n=len(shown), cutoff=0)
    choice_list = f" The choices are {format_list(shown, _MAX_CHOICES)}." if shown else ""
    return InputError(
        f"Unknown {kind} {name!r}.{format_suggestion(name, names, min_similarity)}{choice_list}"
    )


def _find_common_key_prefix(names: list[str]) -> str:
    """Return a common prefix such as `data.`, which would inflate the similarity of `names`."""
    prefix = "".join(names[0].rpartition(".")[:2])
    return prefix if all(name.startswith(prefix) for name in names) else ""


def build_missing_extra_error(extra: str, condition: str = "") -> InputError:
    """Return the error for the uninstalled `extra`; `condition` follows its name."""
    return InputError(
        f"This needs the {extra} extra{condition}. In the checkout, run `uv sync --extra {extra}` "
        f'or `pip install ".[{extra}]"`.'
    )
