"""The MLflow store that receives a sweep: its URI, artifact root and environment."""

import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from harness.config.catalog import expand_home_directory
from harness.config.schema import DEFAULT_OUTPUT
from harness.config.validation import check_tracking_uri
from harness.errors import InputError
from harness.formatting import format_override, redact_credentials

DATABASE_NAME = "mlflow.db"
# MLflow misreads ? and % in a SQLite path, so it runs with `output` as its working directory.
LOCAL_URI = f"sqlite:///{DATABASE_NAME}"
OFFLINE_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
# With its default timeouts, MLflow retries an unreachable server for minutes.
_HTTP_TIMEOUTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
}
# These select the caller's own run, experiment or model, to which MLflow would log.
_CALLER_VARIABLES = (
    "MLFLOW_RUN_ID",
    "MLFLOW_EXPERIMENT_ID",
    "MLFLOW_EXPERIMENT_NAME",
    "MLFLOW_ACTIVE_MODEL_ID",
)
_DATABASE_SCHEMES = ("sqlite", "postgresql", "mysql", "mssql")
_DATABRICKS_URI = re.compile(
    r"databricks|https?://[^/]*\.(databricks\.(com|us)|azuredatabricks\.net)(?![\w.-])", re.I
)


@dataclass(frozen=True)
class Destination:
    """An MLflow store.

    Attributes:
        output: The absolute output directory.
        uri: The tracking URI, or None for the SQLite database in `output`.
        artifact_root: The URI under which new experiments store their files, or None if the
            store decides: a server, or the database in `output`.
    """

    output: Path
    uri: str | None = field(default=None, repr=False)
    artifact_root: str | None = field(default=None, repr=False)

    @classmethod
    def from_config(
        cls, output: str | Path, uri: str | None, artifact_root: str | None = None
    ) -> Destination:
        """Validate the keys `output`, `tracking.uri` and `tracking.artifact_root`.

        Raises:
            InputError: If `uri` is malformed, names Databricks, or names a database server
                without `artifact_root`; or if `artifact_root` is given without a database URI.
        """
        if uri:
            check_tracking_uri(uri)
        if uri and _DATABRICKS_URI.match(uri):
            raise InputError(
                f"tracking.uri={redact_credentials(uri)} (or MLFLOW_TRACKING_URI) names "
                "Databricks, which is not supported. Add tracking.uri=null to use the SQLite "
                "database in `output`, or tracking.uri=http://HOST:5000 for an MLflow server."
            )
        return cls(Path(output).resolve(), uri or None, _resolve_artifact_root(uri, artifact_root))

    @property
    def database(self) -> Path:
        """The SQLite file that is used when `uri` is None."""
        return self.output / DATABASE_NAME

    @property
    def artifacts(self) -> Path:
        """The artifact directory of `database`."""
        return self.output / "artifacts"

    @property
    def is_server(self) -> bool:
        return (self.uri or "").startswith(("http://", "https://"))

    def __str__(self) -> str:
        return redact_credentials(self.uri) if self.uri else str(self.database)

    def get_ui_url(self, link: str) -> str:
        """Return the URL of `link` on a server, or else the command that starts a UI."""
        if self.is_server:
            return f"{str(self).rstrip('/')}/{link}"
        if self.uri:
            return f"mlflow server --backend-store-uri {shlex.quote(str(self))}"
        output = self.output
        if output.is_relative_to(Path.cwd().resolve()):
            output = output.relative_to(Path.cwd().resolve())
        if output == Path(DEFAULT_OUTPUT):
            return "python -m harness ui"
        return f"python -m harness ui {format_override('output', str(output))}"

    def build_environment(self) -> dict[str, str | None]:
        """Return the tracking process's environment variables. None unsets a variable."""
        variables: dict[str, str | None] = dict.fromkeys(_CALLER_VARIABLES)
        variables |= {name: os.environ.get(name, value) for name, value in _HTTP_TIMEOUTS.items()}
        variables |= OFFLINE_ENVIRONMENT | {"MLFLOW_TRACKING_URI": self.uri or LOCAL_URI}
        # Printing a finished run's URL takes one more request to the server.
        variables["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
        if self.uri and self.is_server and (parts := urlsplit(self.uri)).username:
            variables["MLFLOW_TRACKING_URI"] = redact_credentials(self.uri)
            variables["MLFLOW_TRACKING_USERNAME"] = unquote(parts.username)
            variables["MLFLOW_TRACKING_PASSWORD"] = unquote(parts.password or "")
        return variables


def to_artifact_uri(location: str) -> str:
    """Return `location`, a URI or a local path, as a URI without a trailing slash."""
    if not re.match(r"[\w+.-]{2,}:/", location):  # one letter would be a Windows drive
        location = expand_home_directory(location).resolve().as_uri()
    return location.rstrip("/")


def _resolve_artifact_root(uri: str | None, artifact_root: str | None) -> str | None:
    """Return the artifact root of a database URI, and None for any other store."""
    scheme = re.split("[:+]", uri or "")[0]
    if not uri or scheme not in _DATABASE_SCHEMES:
        if artifact_root:
            raise InputError(
                "tracking.artifact_root requires a database URI in tracking.uri. An MLflow server "
                "and the database in `output` have their own artifact stores."
            )
        return None
    if artifact_root:
        return to_artifact_uri(artifact_root)
    if scheme == "sqlite":  # every user of the file needs write access to its directory
        database = Path(unquote(uri.partition(":///")[2].partition("?")[0]))
        return (database.resolve().parent / "artifacts").as_uri()
    raise InputError(
        f"The database at {redact_credentials(uri)} has no artifact store. Add "
        "tracking.artifact_root=LOCATION, a URI or directory that all of its users can access, "
        "such as s3://BUCKET/mlflow or /shared/mlflow."
    )
