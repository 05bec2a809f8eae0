from datetime import date

import pytest

from vlm_pipeline.tasks.extract.values import find_dates, pick_number


def read_number(text):
    number = pick_number(text)
    return number and float(number.value("."))


def read_date(text, month_first):
    order = "month-first" if month_first else "day-first"
    return next(((each.value(order), each.is_ambiguous) for each in find_dates(text)), None)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("42.40", 42.4),
        ("RM42.40", 42.4),
        ("Rs.500", 500),
        ("$1,234.50", 1234.5),
        ("1.234,50 €", 1234.5),
        ("1 234,50", 1234.5),
        ("CHF 1'234.50", 1234.5),
        ("12,50", 12.5),
        ("1,234", 1234),
        ("0,125", 0.125),
        ("3.142", 3.142),
        ("1.234.567", 1234567),
        ("1,23,456", 123456),
        ("$.99", 0.99),
        ("12.-", 12),
        ("-3.20", -3.2),
        ("-$3.20", -3.2),
        ("RM -3.20", -3.2),
        ("3.20-", -3.2),
        ("(3.20)", -3.2),
        ("Total - 3.20", 3.2),
        ("The total for 2 items is $26.75", 26.75),
        ("Three", 3),
        ("14.03.24", None),
        ("Maple Market", None),
    ],
)
def test_amounts(text, number):
    assert read_number(text) == number


@pytest.mark.parametrize(
    "text",
    [
        *("2018-03-28", "2018/3/28", "28/03/2018", "03/28/2018", "28.03.18", "28-03-2018 10:42", "20180328"),
        *("28 MAR 18", "28-Mar-2018", "March 28, 2018", "28th of March 2018", "Mar. 28th, '18", "2018 Mar 28"),
        *("28. März 2018", "28 de marzo de 2018", "2018年3月28日", "At 10:42 on 28/03/2018"),
    ],
)
@pytest.mark.parametrize("month_first", [False, True])
def test_dates_that_can_be_read_in_one_way(text, month_first):
    assert read_date(text, month_first)[:2] == (date(2018, 3, 28), False)


def test_the_order_settles_the_others():
    assert read_date("04/12/17", month_first=False)[:2] == (date(2017, 12, 4), True)
    assert read_date("04/12/17", month_first=True)[:2] == (date(2017, 4, 12), True)
    assert read_date("02/02/99", month_first=True)[:2] == (date(1999, 2, 2), False)


@pytest.mark.parametrize("text", ["", "31/02/2018", "13/13/2018", "March 2018", "No. 12, Jalan 3", "10:42:18"])
def test_what_is_no_date(text):
    assert read_date(text, month_first=False) is None
