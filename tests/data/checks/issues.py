"""Load a table with the data checks on, and apply the resolutions that they offer."""

import pytest

from harness.errors import AmbiguousInputError
from tests.data.tables import load_table


def load_checked(frame, cv=None, **keys):
    return load_table(frame, cv, 0, True, **keys)


def catch_issue(frame, cv=None, **keys):
    """Return the error for `frame`, after checking that each of its resolutions loads."""
    with pytest.raises(AmbiguousInputError) as caught:
        load_checked(frame, cv, **keys)
    for resolution in caught.value.resolutions:
        apply_resolution(frame, resolution, cv, **keys)
    return caught.value


def apply_resolution(frame, resolution, cv=None, **keys):
    sections = {"cv": dict(cv or {}), "data": keys}
    for key, value in resolution.items():
        section, name = key.split(".")
        sections[section][name] = list(map(str, value)) if name == "not_missing" else value
    return load_checked(frame, sections["cv"], **sections["data"])


def list_messages(dataset, kind):
    return [event.message for event in dataset.events if event.kind == kind]


def is_accepted(frame, cv=None, **keys):
    """Return True if `frame` loads without a warning."""
    return not list_messages(load_checked(frame, cv, **keys), "warning")
