import numpy as np
import pytest

from tests.data.tables import (
    get_load_error,
    join_messages,
    load_table,
    make_noise_frame,
    parse_suggested_override,
)

RNG = np.random.default_rng(0)


def make_target_frame(*labels, rows=120):
    return make_noise_frame(rows, y=[labels[row % len(labels)] for row in range(rows)])


@pytest.mark.parametrize(
    "classes",
    [(1, 2), (-1, 1), (0.5, 1.5), (False, True), ("no", "yes"), (10, 20, 30), (1, 2, 3, 5, 6, 7)],
)
@pytest.mark.parametrize("through_file", [False, True])
def test_labels_keep_their_type(classes, through_file, write):
    frame = make_target_frame(*reversed(classes))
    dataset = load_table(write(frame.to_csv(index=False)) if through_file else frame, target="y")
    assert dataset.task == "classification"
    assert [(type(label), label) for label in dataset.classes] == [(type(c), c) for c in classes]
    assert [dataset.classes[code] for code in dataset.y] == frame.y.tolist()


@pytest.mark.parametrize(
    "y",
    [RNG.integers(3, 10, 500), RNG.poisson(2, 500), RNG.integers(0, 90, 500)],
    ids=["grades", "counts", "ages"],
)
def test_integer_measurements_default_to_regression(y):
    assert load_table(make_noise_frame(500, y=y)).task == "regression"
    assert load_table(make_noise_frame(500, y=y), task="classification").classes == tuple(
        np.unique(y)
    )


def test_numeric_classes_allow_regression():
    dataset = load_table(make_target_frame(1, 2), task="regression")
    assert (dataset.classes, dataset.y[:2].tolist()) == ((), [1.0, 2.0])


def test_rows_with_missing_target_are_dropped_and_counted():
    frame = make_target_frame("yes", "no", None, "?", " ", "NA")
    dataset = load_table(frame)
    np.testing.assert_array_equal(dataset.X, frame[frame.y.isin(["yes", "no"])][["a", "b"]])
    assert "Dropped 80 rows where 'y' is missing" in join_messages(dataset)


def test_na_among_codes_requires_override():
    frame = make_target_frame("EU", "NA", "APAC")
    message = get_load_error(frame)
    assert (
        load_table(
            frame, not_missing=parse_suggested_override(message, "data.not_missing")
        ).classes[-1]
        == "NA"
    )
    assert load_table(frame, missing=parse_suggested_override(message, "data.missing")).classes == (
        "APAC",
        "EU",
    )


@pytest.mark.parametrize(
    ("frame", "keys", "cause"),
    [
        (make_target_frame("yes"), {}, "one class"),
        (make_target_frame(2.5), {}, "constant"),
        (make_target_frame(1, 2, rows=6), {}, "6 usable rows"),
        (make_target_frame(None), {}, "120 rows where 'y' is missing"),
        (make_target_frame("low", "high"), {"task": "regression"}, "Regression needs numbers"),
        (make_noise_frame(), {"task": "classification"}, "200 classes in 200 rows"),
        (
            make_target_frame(*(f"c{n}" for n in range(1001)), rows=3003),
            {},
            "limit is 1,000 classes",
        ),
        (make_target_frame(1.5, 2.5, np.inf), {}, "row 3"),
        (make_noise_frame(a=1, b=2), {}, "Every feature is constant"),
        (make_noise_frame(), {"drop": ["a", "b"]}, "no feature column left"),
        (make_noise_frame(), {"drop": ["a"], "keep": ["a"]}, "Both data.drop and data.keep"),
        (make_noise_frame(), {"target": 3}, "indexes run from 0 to 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_target_or_features_raise(frame, keys, cause):
    assert cause in get_load_error(frame, **keys)


def test_suggested_override_drops_infinite_targets():
    frame = make_target_frame(1.5, 2.5, 3.25, np.inf)
    assert (
        len(
            load_table(
                frame, missing=parse_suggested_override(get_load_error(frame), "data.missing")
            ).y
        )
        == 90
    )


@pytest.mark.parametrize("name", ["price (€, net)", "цена", "a[0]", 'it\'s "x"', "2024", "true"])
def test_misspelled_column_gets_a_valid_override(name):
    frame = make_noise_frame().rename(columns={"y": name})
    suggestion = parse_suggested_override(get_load_error(frame, target=f"{name}x"), "data.target")
    assert load_table(frame, target=suggestion).target == name


def test_name_takes_precedence_over_index_and_ignores_case():
    frame = make_noise_frame().set_axis(["2", " Net  Price ", "y"], axis=1)
    assert load_table(frame, target=2).target == "2"
    assert load_table(frame, target=1).target == load_table(frame, target="net price").target


def test_duplicate_name_error_lists_both_indexes():
    frame = make_noise_frame().set_axis(["return", "b", "return"], axis=1)
    assert "data.target=0 or data.target=2" in get_load_error(frame, target="return")
    assert load_table(frame, target=0).features == ("b", "return.1")


def test_footnote_is_not_a_class(write):
    frame = make_noise_frame(60, y=["cat", "dog"] * 30)[["y", "a", "b"]]
    path = write(frame.to_csv(index=False) + ",,\nSource: survey,,\n")
    message = get_load_error(path, target="y")
    assert "'Source: survey' on line 63" in message
    dataset = load_table(
        path, target="y", skip_lines=parse_suggested_override(message, "data.skip_lines")
    )
    assert dataset.fingerprint == load_table(frame).fingerprint
    assert len(load_table(write(frame.to_csv(index=False) + "fox,1.5,\n"), target="y").classes) == 3


@pytest.mark.parametrize(
    ("classes", "requested"),
    [
        (("poor", "fair", "good", "great"), ["poor", "fair", "GOOD", "great"]),
        ((9, 7, 8, 4, 5), ["9", "7", "8", "4.0", "5"]),
        ((True, False), [True, False]),
        (("3.9", "3.10", "3.1"), ["3.9", "3.10", "3.1"]),
    ],
)
def test_data_classes_sets_the_order(classes, requested):
    frame = make_target_frame(*classes)
    dataset = load_table(frame, classes=requested)
    assert dataset.classes == classes
    assert [dataset.classes[code] for code in dataset.y] == frame.y.tolist()
    assert f"Class order: {classes[0]!r}" in join_messages(dataset)
    assert dataset.fingerprint != load_table(frame, task="classification").fingerprint


def test_default_class_order_is_sorted_and_reported():
    frame = make_target_frame("poor", "fair", "good")
    dataset = load_table(frame)
    assert "Class order: 'fair', 'good' and 'poor' (sorted; data.classes" in join_messages(dataset)
    assert load_table(frame, classes=dataset.classes).fingerprint == dataset.fingerprint


@pytest.mark.parametrize(
    ("requested", "cause"),
    [
        (["poor", "fair"], "omitted: 'good'"),
        (["poor", "fair", "good", "great"], "not in the target: 'great'"),
        (["poor", "fair", "good", "poor"], "repeated: 'poor'"),
    ],
)
def test_data_classes_must_be_a_permutation_of_the_labels(requested, cause):
    frame = make_target_frame("poor", "fair", "good")
    assert cause in (message := get_load_error(frame, classes=requested))
    assert (
        len(load_table(frame, classes=parse_suggested_override(message, "data.classes")).y) == 120
    )
    assert "needs classification" in get_load_error(frame, classes=requested, task="regression")
