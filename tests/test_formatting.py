import shlex

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from harness.cli.main import main
from harness.formatting import format_override, redact_credentials

TEXT = st.text("ab1 .,=()[]{}$&#~'\"\\éш-", max_size=8)
SCALARS = TEXT | st.integers() | st.booleans() | st.none() | st.floats(allow_nan=False)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(SCALARS | st.lists(SCALARS, max_size=3))
@example("${a}\\${b}\\")
@example(["2024", "true", "NaN", "1e3", "C:\\data\\new.csv"])
def test_an_override_round_trips_through_the_shell_and_hydra(value):
    [argument] = shlex.split(format_override("data.key", value))
    parsed = OverridesParser.create().parse_override(argument).value()
    config = OmegaConf.to_container(OmegaConf.create({"key": parsed}), resolve=True)
    assert repr(config["key"]) == repr(value)


def test_plain_values_get_no_quotes():
    assert format_override("data.path", "data/churn.csv") == "data.path=data/churn.csv"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at http://me:pw@host:5000/x failed", "at http://host:5000/x failed"),
        ("postgresql://me:p@s/s@host/db", "postgresql://host/db"),
        ("mssql://host/db?password=pw", "mssql://host/db"),
        ("https://token@host", "https://host"),
        ("sqlite:///a@b/c?.db", "sqlite:///a@b/c?.db"),
    ],
)
def test_credentials_are_redacted(text, expected):
    assert redact_credentials(text) == expected


@pytest.mark.parametrize(
    "argument",
    [
        'tracking.uri="http://me:hunter2 x@127.0.0.1:1"',
        'tracking.uri="http://me:hunter2[@127.0.0.1:1"',
        "tracking.uri=http://me:hunter2/x@127.0.0.1:1",
        "tracking.uri=http://me:hunter2 =x@127.0.0.1:1",
        "tracking.uri=http://me:hunter2,x@127.0.0.1:1",
        "tracking.uri=me:hunter2@127.0.0.1:1",
    ],
)
def test_a_malformed_uri_is_rejected_without_showing_its_password(argument, capsys):
    assert main([argument, "--cfg", "job"]) == 2
    assert "hunter2" not in "".join(capsys.readouterr())
