"""Fingerprint the code, libraries and hardware that determine a fit's result."""

import ast
import hashlib
import os
import pkgutil
import platform
import re
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib import invalidate_caches, metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec

from harness.records import Machine

OUR_PACKAGES = ("harness", "algorithms")
# Distributions that are not named after their package. Finding one scans all distributions.
_DISTRIBUTIONS = {"sklearn": "scikit-learn", "algorithms": "boosting-harness"}
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


def compute_digest(value: Any, length: int = 32) -> str:
    """Return `length` hexadecimal digits of the SHA-256 of `value`, ignoring key order."""
    encoded = msgspec.msgpack.encode(value, order="sorted")
    return hashlib.sha256(encoded).hexdigest()[:length]


def get_package_version(distribution: str) -> str:
    """Return the installed version of `distribution`, or "not installed"."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def describe_environment(import_paths: Iterable[str]) -> dict[str, str]:
    """Return the library versions and source digests that the objects in `import_paths` need."""
    files, packages = trace_imports(import_paths)
    distributions = list_distributions(packages)
    fit_packages = (Path(__file__).with_name(name) for name in ("features", "models", "training"))
    code = {"harness": compute_source_digest(*fit_packages)}
    if "algorithms" in packages:
        code["algorithms"] = compute_source_digest(*find_module_paths("algorithms"))
    code |= {
        name: digest for name in distributions if (digest := _compute_local_build_digest(name))
    }
    for package, modules in groupby(files, lambda module: module.partition(".")[0]):
        code[package] = compute_digest(
            {module: _read_source(files[module]) for module in modules}, 12
        )
    return (
        {"python": platform.python_version()}
        | {name: get_package_version(name) for name in distributions}
        | {f"{name} code": value for name, value in code.items()}
    )


def list_distributions(packages: Collection[str]) -> list[str]:
    """Return the distributions required to fit with the top-level `packages`."""
    libraries = [find_distribution(name) for name in sorted(packages) if name not in OUR_PACKAGES]
    compiler = ["numba"] if "algorithms" in packages else []
    return list(dict.fromkeys(["numpy", "scipy", "scikit-learn", *compiler, *libraries]))


def find_distribution(package: str) -> str:
    """Return the name of the distribution that installed `package`, or else `package`."""
    if package in _DISTRIBUTIONS or not any(map(is_installed, find_module_paths(package))):
        return _DISTRIBUTIONS.get(package, package)
    with suppress(metadata.PackageNotFoundError):
        return metadata.distribution(package).name
    return _get_distributions_by_package().get(package, [package])[0]


def compute_file_digests(files: Iterable[Path]) -> dict[str, str]:
    """Return the digest of each existing file, by its path relative to the working directory."""
    cwd = Path.cwd()
    return {
        str(file.relative_to(cwd) if file.is_relative_to(cwd) else file): compute_digest(
            _read_source(file)
        )
        for file in files
        if file.is_file()
    }


_get_distributions_by_package = cache(metadata.packages_distributions)


def _compute_local_build_digest(name: str) -> str:
    """Digest a distribution installed from a directory or URL, whose version may not change."""
    distribution = next(iter(metadata.distributions(name=name)), None)
    if not distribution or not distribution.read_text("direct_url.json"):
        return ""
    sources = (file for file in distribution.files or [] if file.suffix == ".py" and file.hash)
    return compute_digest({str(file): file.hash and file.hash.value for file in sources}, 12)


def find_module_paths(module: str) -> list[Path]:
    """Return the file of the top-level `module`, or its directories if it is a package."""
    spec = find_spec(module)
    locations = (spec.submodule_search_locations or [str(spec.origin)]) if spec else []
    return sorted({Path(location).resolve() for location in locations})


def compute_source_digest(*roots: Path) -> str:
    """Return a digest of the Python files at or under `roots`."""
    files = [file for root in roots for file in (root.rglob("*.py") if root.is_dir() else [root])]
    return compute_digest([_read_source(file) for file in sorted(files)], 12)


def _read_source(file: Path) -> bytes:
    return file.read_bytes().replace(b"\r\n", b"\n")


@cache
def describe_machine() -> Machine:
    """Return this machine's CPU model, core count and operating system."""
    from llvmlite.binding import get_host_cpu_name

    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return Machine(
        # A virtual machine's model name may omit the generation.
        cpu=f"{model[1] if model else platform.processor()} ({get_host_cpu_name()})",
        cores=os.cpu_count() or 1,
        system=f"{platform.system()} {platform.machine()}",
    )


def compute_machine_id(machine: Machine) -> str:
    """Return the ID of `machine` for the `machine` column of cells.csv."""
    return f"m{compute_digest(machine, 7)}"


def trace_imports(paths: Iterable[str]) -> tuple[dict[str, Path], set[str]]:
    """Follow imports from the dotted `paths`, by parsing sources without running them.

    Imports inside functions are included.

    Returns:
        The user's source files by module name, and the other top-level packages reached.
    """
    invalidate_caches()
    files: dict[str, Path] = {}
    packages: set[str] = set()
    pending = list(paths)
    while pending:
        for spec in _iter_module_specs(pending.pop()):
            package, file = spec.name.partition(".")[0], _get_spec_file(spec)
            if package in OUR_PACKAGES or (file and is_installed(file)):
                packages.add(package)
                break
            if file and _is_user_file(file) and spec.name not in files:
                files[spec.name] = file
                pending += _list_imports(file, spec.parent or "")
    return dict(sorted(files.items())), packages


def list_new_user_modules(known_modules: Collection[str]) -> dict[str, Path]:
    """Return the files of the user's loaded modules that are not in `known_modules`, by name."""
    specs = {
        name: getattr(sys.modules[name], "__spec__", None)
        for name in sys.modules.keys() - known_modules
        if name.partition(".")[0] not in OUR_PACKAGES
    }
    files = {
        name: _get_spec_file(spec) for name, spec in specs.items() if isinstance(spec, ModuleSpec)
    }
    return {name: file for name, file in files.items() if file and _is_user_file(file)}


def find_top_level_package(module: str, file: Path) -> tuple[str, Path]:
    """Return the name and path of the top-level file or directory of `module`, given its `file`."""
    package, *inner = module.split(".")
    depth = len(inner) + (file.stem == "__init__")
    return (package, file.parents[depth - 1]) if depth else (package + file.suffix, file)


def is_installed(path: Path) -> bool:
    """Return True if `path` is inside a site-packages or dist-packages directory."""
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _is_user_file(file: Path) -> bool:
    return not (is_installed(file) or file.resolve().is_relative_to(_STANDARD_LIBRARY))


def _get_spec_file(spec: ModuleSpec) -> Path | None:
    file = Path(spec.origin).absolute() if spec.has_location and spec.origin else None
    return file if file and file.is_file() else None


def _iter_module_specs(path: str) -> Iterator[ModuleSpec]:
    """Yield the specs of a, a.b and a.b.c for the `path` a.b.c, as far as they are modules."""
    package, *inner = path.split(".")
    spec = None
    with suppress(ImportError, ValueError):  # such as __main__, which has no spec
        spec = find_spec(package)
    while spec:
        yield spec
        if not inner or spec.submodule_search_locations is None:
            return
        spec = _find_submodule_spec(
            f"{spec.name}.{inner.pop(0)}", list(spec.submodule_search_locations)
        )


def _find_submodule_spec(name: str, directories: list[str]) -> ModuleSpec | None:
    """Like `find_spec`, but without importing the parent package."""
    finders = filter(None, map(pkgutil.get_importer, directories))
    specs = [spec for finder in finders if (spec := finder.find_spec(name))]
    if not specs:  # an editable install may register its own finder
        others = (finder for finder in sys.meta_path if finder is not PathFinder)
        return next(filter(None, (finder.find_spec(name, directories) for finder in others)), None)
    namespace = ModuleSpec(name, None, is_package=True)
    namespace.submodule_search_locations = [
        directory for spec in specs for directory in spec.submodule_search_locations or []
    ]
    return next((spec for spec in specs if spec.loader), namespace)


def _list_imports(file: Path, package: str) -> list[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError, ValueError:  # an extension module, or an error that the fit reports
        return []
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import outside any package
                module = resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{module}.{alias.name}" for alias in node.names]
    return names
