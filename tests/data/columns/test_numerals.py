"""Numbers with units, multipliers, thousands separators and bounds."""

import numpy as np
import pytest

from harness.config.schema import DataSpec, SplitSpec
from harness.data.loading import load_dataset
from harness.errors import AmbiguousInputError
from tests.data.tables import (
    get_feature,
    get_load_error,
    join_messages,
    load_table,
    make_noise_frame,
    parse_suggested_override,
    read_new_matrix,
)

SIZES = np.arange(200) / 4 + 1


def format_sizes(unit, first=None):
    return [first or f"{SIZES[0]}{unit}", *(f"{size}{unit}" for size in SIZES[1:])]


@pytest.mark.parametrize("others", [2, 60])
def test_second_unit_raises_or_becomes_missing(others):
    frame = make_noise_frame(x=format_sizes(" kg")[:others] + format_sizes(" g")[others:])
    message = get_load_error(frame)
    assert "has '1.0 kg' among its numbers of 'g'" in message
    values = get_feature(load_table(frame, numbers=["x"]), "x")
    np.testing.assert_array_equal(values, [np.nan] * others + [*SIZES[others:]])


@pytest.mark.parametrize("name", ["x", "y"])
@pytest.mark.parametrize("invalid", [["kW"], [f"{power} hp" for power in range(9)]])
def test_every_resolution_of_an_invalid_unit_loads(name, invalid):
    frame = make_noise_frame(**{name: invalid + format_sizes(" kW")[len(invalid) :]})
    with pytest.raises(AmbiguousInputError) as caught:
        load_table(frame)
    resolutions = [
        {key.removeprefix("data."): value for key, value in resolution.items()}
        for resolution in caught.value.resolutions
    ]
    dataset = load_table(frame, **resolutions[0])
    values = dataset.y if name == "y" else get_feature(dataset, "x")[len(invalid) :]
    np.testing.assert_array_equal(values, SIZES[len(invalid) :])
    if name == "x":
        assert all("x" in load_table(frame, **keys).features for keys in resolutions)


@pytest.mark.parametrize(
    ("cells", "first"),
    [
        (format_sizes("M", first="231k"), [231e3, 1.25e6]),
        (format_sizes("k", first="950"), [950, 1250]),
        (format_sizes("", first="1.2k"), [1200, 1.25]),
        ([f"€{cell}" for cell in format_sizes("m", first="500k")], [5e5, 1.25e6]),
    ],
)
def test_data_numbers_applies_multipliers(cells, first):
    frame = make_noise_frame(x=cells)
    dataset = load_table(
        frame, numbers=parse_suggested_override(get_load_error(frame), "data.numbers")
    )
    assert get_feature(dataset, "x")[:2].tolist() == first
    np.testing.assert_array_equal(read_new_matrix(dataset, frame[:2]), dataset.X[:2])


def test_lower_bounds_are_numbers():
    dataset = load_table(make_noise_frame(x=["100+", "10,000+", "1,000,000+", "500+"] * 50))
    assert get_feature(dataset, "x")[:4].tolist() == [100, 1e4, 1e6, 500]


@pytest.mark.parametrize(
    "labels",
    [
        [f"{row}{seat}" for row in range(1, 11) for seat in "ABCD"],
        ["1st", "2nd", "3rd", *(f"{rank}th" for rank in range(4, 21))],
        ["36 months", "60 months"],
    ],
    ids=["seats", "ranks", "terms"],
)
def test_codes_with_letters_stay_categories(labels):
    assert load_table(make_noise_frame(x=np.resize(labels, 200))).categorical == (2,)


def test_data_numbers_never_empties_a_column():
    terms = make_noise_frame(x=["36 months", "60 months"] * 100)
    assert get_feature(load_table(terms, numbers=["x"]), "x")[:2].tolist() == [36, 60]
    assert "holds no numbers" in get_load_error(
        make_noise_frame(x=["red", "blue"] * 100), numbers=["x"]
    )


@pytest.mark.parametrize("separator", [";", ","])
@pytest.mark.parametrize("order", [1, -1])
def test_dotted_thousands_beside_decimal_points_raise(separator, order, write):
    sizes = np.arange(100, 3100, 3)[::order]
    frame = make_noise_frame(1000, x=[f"{size:,}".replace(",", ".") for size in sizes])
    path = write(frame.to_csv(index=False, sep=separator))
    assert parse_suggested_override(get_load_error(path, target="y"), "data.decimal") == "point"
    thousands = load_table(path, target="y", decimal="comma")
    np.testing.assert_array_equal(thousands.X, frame.assign(x=sizes)[["a", "b", "x"]])
    decimals = load_table(path, target="y", decimal="point")
    np.testing.assert_array_equal(get_feature(decimals, "x"), frame.x.astype(float))


def test_three_decimals_throughout_are_not_ambiguous(write):
    path = write(make_noise_frame(x=SIZES * 4.5).to_csv(index=False, float_format="%.3f"))
    np.testing.assert_array_equal(get_feature(load_table(path, target="y"), "x"), SIZES * 4.5)


@pytest.mark.parametrize(
    "ascending",
    [
        ["<1", *map(str, range(1, 21)), ">20"],
        ["0", "1", "2", "3+"],
        ["1", "2", "3", "4", "> 4"],
        ["0", "<0,01", "0,01", "0,5", "≥0,5", "7,25"],
        ["<=-5", "-5", "5", ">=5"],
        ["<5%", "5%", "12%", ">12%"],
        ["<1 kg", *(f"{size} kg" for size in range(1, 21)), ">20 kg"],
        ["1", "1.5", "1e18", ">1e18"],
    ],
    ids=lambda ascending: ascending[-1],
)
@pytest.mark.parametrize("numbers", [[], ["x"]])
def test_bounds_keep_their_order_in_training_and_in_new_rows(ascending, numbers):
    frame = make_noise_frame(x=np.resize(ascending, 200))
    dataset = load_table(frame, numbers=numbers)
    assert dataset.categorical == ()
    assert (np.diff(get_feature(dataset, "x")[: len(ascending)]) > 0).all()
    assert "a bound such as" in join_messages(dataset)
    for row in (0, len(ascending) - 1):
        np.testing.assert_array_equal(read_new_matrix(dataset, frame.iloc[[row]]), dataset.X[[row]])


@pytest.mark.parametrize("step", [1, 0.25])
def test_bounds_that_training_lacked_keep_their_order(step):
    dataset = load_table(make_noise_frame(x=np.arange(200) % 30 * step))
    values = read_new_matrix(dataset, make_noise_frame(5, x=["4", "<5", "5", ">5", "6"]))[:, 2]
    assert values[0] <= values[1] < values[2] < values[3] <= values[4]


@pytest.mark.parametrize(
    "labels", [["<=50K", ">50K"], ["<10", "10-49", "50+"], ["1", "1-", "2", "2+", "2-"]]
)
def test_ranges_and_grades_stay_categories(labels):
    assert load_table(make_noise_frame(x=np.resize(labels, 200))).categorical == (2,)


def test_bounds_in_the_target_are_not_numbers():
    classes = ("1", "2", "3", ">3")
    assert load_table(make_noise_frame(y=np.resize(classes, 200))).classes == classes
    assert "has '>50'" in get_load_error(make_noise_frame(y=format_sizes("", first=">50")))


def test_without_parse_bounds_they_are_categories_or_missing(tmp_path):
    frame = make_noise_frame(x=["1", "2", "3", ">3"] * 50, z=format_sizes("", first="<1"))
    spec = DataSpec(target="y", numbers=("z",))
    dataset = load_dataset(
        "table", spec, SplitSpec(), 0, tmp_path, frame, False, parse_bounds=False
    )
    assert dataset.categorical == (2,)
    assert np.isnan(get_feature(dataset, "z")[0])
    np.testing.assert_array_equal(read_new_matrix(dataset, frame), dataset.X)
