"""Log a saved model as an MLflow model. This module runs in the tracking process."""

import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from types import NoneType

import mlflow
import pandas as pd
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType

from harness.fingerprint import (
    OUR_PACKAGES,
    find_module_paths,
    find_top_level_package,
    get_package_version,
    list_distributions,
    trace_imports,
)
from harness.inference.model_store import SavedModel
from harness.inference.predictor import MLFLOW_PARAMS, Predictor
from harness.report.markdown import escape_markdown
from harness.storage.manifest import Manifest
from harness.tracking.destination import Destination
from harness.tracking.experiment import get_client, link_from_summary, open_experiment
from harness.tracking.records import DESCRIPTION_TAG, format_run_url

_REQUIRED_DISTRIBUTIONS = ("chardet", "mlflow", "msgspec", "pandas", "pyarrow", "python-calamine")


def log_model(
    destination: Destination,
    manifest: Manifest,
    model: SavedModel,
    params: dict[str, str],
    metrics: dict[str, float],
    registered_name: str | None,
) -> tuple[str, str]:
    """Log `model` in a new run, with the code that it needs, and link it to its sweep.

    Args:
        destination: The tracking store.
        manifest: The sweep that the model comes from.
        model: The model.
        params: The run's parameters, which include `dataset` and `algorithm`.
        metrics: The model's scores in the sweep.
        registered_name: If given, the registered model that gets a new version.

    Returns:
        The URI of the version or of the logged model, and a location that `load_model` accepts.
    """
    experiment_id = open_experiment(destination, manifest.name).experiment_id
    client, predictor = get_client(destination), Predictor.from_bytes(model.predictor)
    files, packages = trace_imports([*model.import_paths, *model.user_modules])
    # A module that the estimator imported by path is not found by its name.
    files = {module: Path(file) for module, file in model.user_modules.items()} | files
    packages = {*packages, "algorithms"}  # for explain=true
    if predictor.interval_model:
        packages.add("lightgbm")
    distributions = sorted({*_REQUIRED_DISTRIBUTIONS, *list_distributions(packages)})
    name = re.sub(r"[^\w-]+", "_", f"{params['dataset'][:100]}-{params['algorithm'][:100]}")
    tags = {"sweep_id": manifest.sweep_id, "level": "model"}
    with (
        TemporaryDirectory() as directory,
        mlflow.start_run(experiment_id=experiment_id, run_name=f"model {name}", tags=tags) as run,
    ):
        mlflow.log_params(params)
        data_path = Path(directory) / "predictor.msgpack"
        data_path.write_bytes(model.predictor)
        logged = mlflow.pyfunc.log_model(
            name=name,
            loader_module="harness.inference.predictor",
            data_path=str(data_path),
            signature=_build_signature(predictor, has_inputs=registered_name is not None),
            input_example=pd.DataFrame([predictor.build_example()]),
            code_paths=_copy_code(files, packages, Path(directory) / "code"),
            pip_requirements=[f"{each}=={get_package_version(each)}" for each in distributions],
            tags=tags,
        )
        mlflow.log_metrics(metrics, model_id=logged.model_id)
        uri, run_id = logged.model_uri, run.info.run_id
        if registered_name:
            version = mlflow.register_model(uri, registered_name, tags=tags).version
            uri = f"models:/{registered_name}/{version}"
        link = f"[{escape_markdown(uri)}]({format_run_url(experiment_id, run_id)})"
        sweep_url = link_from_summary(client, experiment_id, manifest.sweep_id, f"Model: {link}")
        sweep = escape_markdown(f"{manifest.name}-{manifest.sweep_id}")
        scores = ", ".join(f"{key}={value:.4g}" for key, value in metrics.items())
        description = f"From the sweep [{sweep}]({sweep_url})." if sweep_url else f"From {sweep}."
        description += f" {escape_markdown(scores)}"
        mlflow.set_tag(DESCRIPTION_TAG, description)
        if registered_name:
            client.update_model_version(registered_name, version, description)
    return uri, uri if destination.is_server else logged.artifact_path


def _build_signature(predictor: Predictor, has_inputs: bool) -> ModelSignature:
    """Describe the model. With `has_inputs`, MLflow rejects a file's path as input.

    The inputs have no type, since MLflow would otherwise convert or reject values such as "12%".
    """
    types = {bool: "boolean", NoneType: "double", str: "string", list: "string"}
    params = [
        ParamSpec(name, types[type(default)], default, (-1,) if default == [] else None)
        for name, default in MLFLOW_PARAMS.items()
    ]
    inputs = Schema([ColSpec(AnyType(), name) for name in predictor.schema.readers])
    kind = pd.Series(predictor.classes or [0.0]).dtype.kind
    output_type = {"b": "boolean", "i": "long", "f": "double"}.get(kind, "string")
    outputs = Schema([ColSpec(output_type, "prediction")])
    return ModelSignature(inputs if has_inputs else None, outputs, ParamSchema(params))


def _copy_code(files: dict[str, Path], packages: set[str], directory: Path) -> list[str]:
    """Copy our `packages` and the top-level packages of the user's `files` into `directory`.

    The directories of a namespace package are merged. Returns the paths of the copies.
    """
    sources = {find_top_level_package(module, file) for module, file in files.items()}
    for name in {"harness", *packages}.intersection(OUR_PACKAGES):
        sources.update((name, path) for path in find_module_paths(name))
    directory.mkdir()
    ignored = shutil.ignore_patterns("__pycache__", ".*")
    for name, source in sorted(sources):
        if source.is_dir():
            shutil.copytree(source, directory / name, ignore=ignored, dirs_exist_ok=True)
        else:
            shutil.copy(source, directory / name)
    return sorted(map(str, directory.iterdir()))
