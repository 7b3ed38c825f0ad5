"""Find config files without importing Hydra."""

import os
from pathlib import Path

from harness.errors import InputError

GROUPS = ("sweep", "algorithms", "datasets", "executor")

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel has conf/ inside the package; a checkout has it beside the package.
PACKAGED_CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def resolve_config_directory(path: str | Path) -> Path:
    """Return `path` with ~ expanded, or raise `InputError` if it is not a directory."""
    directory = expand_home_directory(path)
    if not directory.is_dir():
        raise InputError(f"The config directory {directory} does not exist.")
    return directory


def list_config_files(group: str, config_dir: Path | None = None) -> dict[str, Path]:
    """Return the files of `group` by name. Those in `config_dir` override the packaged ones."""
    directories = [PACKAGED_CONF, *([config_dir] if config_dir else [])]
    return {
        path.stem: path
        for directory in directories
        for path in sorted((directory / group).glob("*.yaml"))
    }


def read_config_description(path: Path) -> str:
    """Return the first comment line of the config file at `path`, or an empty string."""
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    first = next((line for line in lines if "@package" not in line), "")
    return first.removeprefix("#").strip() if first.startswith("#") else ""


def expand_home_directory(path: str | Path) -> Path:
    """Return `path` with ~ expanded. `Path.expanduser` raises on a name such as ~$book.xlsx."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
