"""`ui`: open MLflow on the latest sweep's runs."""

from argparse import Namespace
from functools import partial
from pathlib import Path

from harness.cli.keys import parse_command_keys, resolve_tracking_uri
from harness.config.conversion import convert_config
from harness.config.schema import DEFAULT_OUTPUT
from harness.tracking.destination import Destination
from harness.tracking.ui import serve_ui


def run(arguments: Namespace) -> int:
    """Serve the local database, or print how to open a remote store. Return the exit status."""
    keys = parse_command_keys(arguments, ["output", "port", "tracking.uri"])
    output = Path(str(keys.get("output", DEFAULT_OUTPUT))).resolve()
    destination = Destination(output, resolve_tracking_uri(keys) or None)
    if destination.uri:
        print(f"MLflow: {destination.get_ui_url('')}")
        print("For the local database, add tracking.uri=null.")
        return 0
    port = convert_config(keys["port"], int, "port") if "port" in keys else None
    serve_ui(destination, port, partial(print, flush=True))
    return 0
