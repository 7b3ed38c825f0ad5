import numpy as np
import pandas as pd
import pytest

from tests.data.checks.issues import (
    apply_resolution,
    catch_issue,
    is_accepted,
    list_messages,
    load_checked,
)

RNG = np.random.default_rng(0)
ROW_COUNT = 1000
FEATURES = pd.DataFrame(RNG.normal(size=(ROW_COUNT, 12)), columns=list("abcdefghijkl"))
A, B, C = FEATURES.a, FEATURES.b, FEATURES.c
AMOUNT = A + B**2 + RNG.normal(size=ROW_COUNT)
CHURN = AMOUNT > 1
START = RNG.uniform(0, 1000, ROW_COUNT)
SMALL, LARGE = (
    np.exp(A + RNG.normal(0, 0.5, ROW_COUNT)),
    20 * np.exp(B + RNG.normal(0, 0.5, ROW_COUNT)),
)
PRICE, QUANTITY = RNG.uniform(2, 80, ROW_COUNT).round(2), RNG.integers(0, 20, ROW_COUNT)
HEIGHT, MASS = RNG.normal(1.7, 0.1, ROW_COUNT), RNG.normal(75, 12, ROW_COUNT)
P, Q = RNG.normal(size=(2, ROW_COUNT))
TICKETS = RNG.integers(0, 60, ROW_COUNT)
NOTES = np.array(
    [f"call {n} ended with {('stay', 'exit')[c]}" for n, c in zip(TICKETS, CHURN, strict=True)]
)

LEAKS = {
    "a copy in other units": (AMOUNT, {"in cents": AMOUNT * 100}),
    "its logarithm": (np.exp(2 * AMOUNT), {"log": AMOUNT}),
    "a sum": (SMALL + LARGE, {"small": SMALL, "large": LARGE}),
    "a difference of correlated columns": (AMOUNT, {"start": START, "end": START + AMOUNT}),
    "a sum with missing values": (
        AMOUNT,
        {"p": START / 500, "q": (AMOUNT - START / 500).mask(C > 1)},
    ),
    "a relabeled class": (CHURN, {"status": np.where(CHURN, "left", "stayed")}),
    "a noisy label": (CHURN, {"flag": CHURN ^ (np.arange(ROW_COUNT) % 200 == 0)}),
    "a value only one class has": (CHURN, {"days to leaving": pd.Series(START).where(CHURN)}),
    "the score behind a grade": (pd.qcut(AMOUNT, 4, labels=list("ABCD")), {"score": AMOUNT}),
    "a threshold on a sum": (CHURN, {"p": START / 300, "q": AMOUNT - START / 300}),
    "a product with zeros": ((PRICE * QUANTITY).round(2), {"price": PRICE, "count": QUANTITY}),
    "a product of signed factors": (P * Q, {"p": P, "q": Q}),
    "a product of three": (PRICE * SMALL * LARGE, {"price": PRICE, "p": SMALL, "q": LARGE}),
    "a product with missing values": (SMALL * LARGE, {"p": SMALL.mask(C > 1), "q": LARGE}),
    "a ratio": ((LARGE / SMALL).round(2), {"small": SMALL, "large": LARGE}),
    "a ratio with a square": (MASS / HEIGHT**2, {"height": HEIGHT, "mass": MASS}),
    "the logarithm of a ratio": (np.log(PRICE / SMALL), {"price": PRICE, "small": SMALL}),
    "a percentage change": (5 * AMOUNT, {"old": PRICE, "new": PRICE * (1 + AMOUNT / 20)}),
    "a share of a total": (SMALL / (SMALL + LARGE), {"small": SMALL, "large": LARGE}),
    "a threshold on a ratio": (LARGE / PRICE > 0.6, {"price": PRICE, "large": LARGE}),
    "a note that states the class": (CHURN, {"note": NOTES}),
    "a note with errors": (CHURN ^ (np.arange(ROW_COUNT) % 40 == 0), {"note": NOTES}),
    "two copies": (AMOUNT, {"once": AMOUNT, "twice": 2 * AMOUNT}),
}
OUTLIER = np.where(np.arange(ROW_COUNT) == 0, 1e6, 0)
NON_LEAKS = {
    "a strong linear signal": (3 * A + 2 * B + RNG.normal(0, 0.5, ROW_COUNT), {}),
    "a strong single signal": (A + RNG.normal(0, 0.3, ROW_COUNT) > 0, {}),
    "a noisy product": (SMALL * LARGE * RNG.lognormal(0, 0.4, ROW_COUNT), {"p": SMALL, "q": LARGE}),
    "a product with an absent factor": (PRICE * (1 + QUANTITY), {"price": PRICE}),
    "one outlier": (AMOUNT + OUTLIER, {"size": C + OUTLIER}),
    "a rare class": (np.arange(ROW_COUNT) % 200 == 0, {}),
    "many levels": (
        CHURN,
        {"shop": RNG.integers(0, 700, ROW_COUNT).astype(str).astype(object) + "x"},
    ),
    "inf and 1e300": (AMOUNT, {"extreme": np.resize([np.inf, 1e300, -1e300, 1], ROW_COUNT)}),
}


@pytest.mark.parametrize("case", LEAKS)
def test_a_leak_can_be_dropped_or_kept(case):
    y, columns = LEAKS[case]
    frame = FEATURES.assign(**columns, y=y)
    drop_overrides, keep_overrides = catch_issue(frame, drop=["l"]).resolutions
    assert sorted(drop_overrides["data.drop"]) == sorted(["l", *columns])
    assert sorted(keep_overrides["data.keep"]) == sorted(columns)
    assert not list_messages(apply_resolution(frame, drop_overrides), "warning")
    [warning] = list_messages(apply_resolution(frame, keep_overrides), "warning")
    assert all(repr(name) in warning for name in columns)


@pytest.mark.parametrize("case", NON_LEAKS)
def test_no_false_positive(case):
    y, columns = NON_LEAKS[case]
    assert is_accepted(FEATURES.assign(**columns, y=y))


@pytest.mark.parametrize("shape", [(25, 8), (40, 500), (120, 60)])
def test_no_false_positive_on_small_or_wide_noise(shape):
    frame = pd.DataFrame(RNG.normal(size=shape)).add_prefix("x")
    assert is_accepted(frame.assign(y=RNG.normal(size=shape[0])))
    assert is_accepted(frame.assign(y=np.arange(shape[0]) % 2))


def test_duplicate_rows_are_not_a_leak():
    frame = FEATURES.assign(y=CHURN)[:80]
    assert is_accepted(pd.concat([frame] * 40))


def test_cv_keys_do_not_suppress_a_leak():
    frame = FEATURES.assign(y=AMOUNT, cents=100 * AMOUNT, shop=np.arange(ROW_COUNT) % 40)
    for cv in ({"independent": True}, {"group": "shop"}, {"time": "row_order"}):
        assert catch_issue(frame, cv).resolutions[0] == {"data.drop": ["cents"]}


def test_on_few_rows_only_an_exact_sum_is_a_leak():
    frame = FEATURES[:60].assign(y=FEATURES[list("abcde")].sum(axis=1))
    assert catch_issue(frame).resolutions[0] == {"data.drop": list("abcde")}
    assert is_accepted(frame.assign(y=frame.y + 0.05 * np.sin(frame.index)))


def test_a_leak_that_does_not_change_the_score_is_a_warning():
    size = np.arange(ROW_COUNT) % 7.0
    frame = FEATURES.assign(whole=size // 2, odd=size % 2, y=size**2, root=size)
    [warning] = list_messages(load_checked(frame), "warning")
    assert "'root'" in warning and "about as well" in warning


def test_a_leaking_code_is_offered_as_a_leak_first_and_as_a_group_second():
    frame = FEATURES.assign(reason=[f"R{n}" for n in 2 * TICKETS + CHURN], y=CHURN)
    assert catch_issue(frame).resolutions == [
        {"data.drop": ["reason"]},
        {"cv.group": "reason"},
        {"data.keep": ["reason"]},
    ]


@pytest.mark.parametrize("template", [None, "${}"])
def test_a_dropped_leak_is_not_reported_as_a_group(template):
    exact = pd.Series(np.exp(4.5 + AMOUNT / 2))
    price = exact.round().where(C > 0.5, (exact / 50).round() * 50 + 50).astype(int)
    column = price.map(template.format) if template else price
    frame = FEATURES.assign(price=column, y=np.log(price))
    assert catch_issue(frame).resolutions[0] == {"data.drop": ["price"]}
    assert is_accepted(frame, drop=["price"])
