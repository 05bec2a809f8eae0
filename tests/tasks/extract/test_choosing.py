import pytest

from tests.tasks.extract.printed import found_in

TILL = """
CORNER DELI
12 Main Street, Dayton, OH 45402
02/03/2016 10:42
Protein bar            2.50
Coffee    2 x 3.00     6.00
Member discount       -0.50
Subtotal               8.00
Tax 7.25%              0.58
Total                  8.58
Rounding               0.02
                       8.60
Cash                  20.00
Change                11.40
"""


def values(typed, schema, **said):
    return {name: (each.value, bool(each.doubt)) for name, each in found_in(typed, schema, **said).items()}


def test_a_till_receipt():
    found = found_in(TILL, "receipt", shop="Corner Deli", date="02/03/2016", total="8.60", tax="0.58")
    assert {name: each.value for name, each in found.items()} == {
        "shop": "CORNER DELI",
        "date": "2016-02-03",
        "total": 8.6,
        "currency": "USD",
        "tax": 0.58,
        "items": [
            {"description": "Protein bar", "quantity": None, "unit_price": None, "amount": 2.5},
            {"description": "Coffee", "quantity": 2, "unit_price": 3, "amount": 6},
            {"description": "Member discount", "quantity": None, "unit_price": None, "amount": -0.5},
        ],
    }
    assert not any(each.doubt for each in found.values())
    assert found["total"].source == {"page": 1, "box": [138, 140, 162, 150], "text": "8.60"}


@pytest.mark.parametrize("said", ["20.00", "8.58", "8.00", "8.66", ""])
@pytest.mark.parametrize("name", ["total", "grandTotal", "total_amount", "Gesamtbetrag"])
def test_the_arithmetic_outweighs_the_model(name, said):
    assert values(TILL, f"{name} float", **{name: said}) == {name: (8.6, False)}


def test_a_space_that_may_set_off_thousands_is_doubted():
    assert values("Total  1 250.00", "total float", total="250.00")["total"][1]


def test_a_two_digit_year_that_would_lie_far_ahead_is_doubted():
    assert values("Date  23/04/67", "date date", date="23/04/67")["date"][1]
    assert values("Date  23/04/24", "date date", date="23/04/24") == {"date": ("2024-04-23", False)}


def test_a_south_african_company_is_not_australian():
    assert values("Karoo Feeds (Pty) Ltd\nTotal  R 450.00", "currency")["currency"][0] == "ZAR"


def test_the_rate_is_not_the_tax():
    assert values(TILL, "tax float", tax="7.25%") == {"tax": (0.58, False)}


def test_disagreement_without_proof_is_doubt():
    found = found_in("Lunch  12.00\nTotal  15.00", "total float", total="12.00")["total"]
    assert (found.value, found.doubt) == (15, "The model read '12.00'.")


def test_figures_that_do_not_add_up_are_doubted():
    found = found_in("Total  18.00\nCash  20.00\nChange  7.00", "total float", total="18.00")["total"]
    assert found.value == 18 and "13.00" in found.doubt


@pytest.mark.parametrize(
    ("typed", "said", "total", "currency"),
    [
        ("Netto  1.882,27 €\nGesamtbetrag  2.239,90 €", "2.239", 2239.9, "EUR"),
        ("Total  Rp 125.000", "125.000", 125000, "IDR"),
        ("Total TTC  1 234,50 €", "1 234,50", 1234.5, "EUR"),
        ("Total  CHF 1'234.50", "1'234.50", 1234.5, "CHF"),
        ("Total  KWD 12.500", "12.500", 12.5, "KWD"),
        ("ありがとう\n合 計  ¥1,280\nお預り  ¥2,000\nお釣り  ¥720", "2,000", 1280, "JPY"),
        ("Sydney NSW 2000\nTotal  $12.50", "12.50", 12.5, "AUD"),
        ("Tel +46 8 123 456 78\nAtt betala  245,00 kr", "245,00", 245, "SEK"),
        ("CUP 2.00\nTotal AED 1,250.00", "1,250.00", 1250, "AED"),
        ("GSTIN 29AB\nGrand Total  Rs. 1,23,456.00", "1,23,456.00", 123456, "INR"),
        ("Total  -£3.20", "3.20", -3.2, "GBP"),
    ],
)
def test_amounts_and_currencies_follow_the_document(typed, said, total, currency):
    assert values(typed, "total float, currency", total=said) == {
        "total": (total, False),
        "currency": (currency, False),
    }


def test_what_the_document_leaves_open_is_doubted():
    found = values("Date 02/03/2016\nTotal  $ 12.50", "date date, currency", date="02/03/2016")
    assert found == {"date": ("2016-02-03", True), "currency": ("USD", True)}
    assert values("GST  0.60\nTotal  10.60", "currency?") == {"currency": (None, True)}
    assert values("Total  1.250", "total float", total="1.250") == {"total": (1250, True)}


@pytest.mark.parametrize(
    ("clue", "date"),
    [
        ("Austin, TX 78701", "2016-02-03"),
        ("(512) 555-0134", "2016-02-03"),
        ("Return by 03/17/2016", "2016-02-03"),
        ("Return by 17/03/2016", "2016-03-02"),
        ("London EC1A 1BB", "2016-03-02"),
        ("www.shop.com.my", "2016-03-02"),
        ("Total  3,50 €", "2016-03-02"),
        ("Merci", "2016-03-02"),
    ],
)
def test_the_order_of_day_and_month_follows_the_document(clue, date):
    assert values(f"Date: 02/03/2016\n{clue}", "date date", date="02/03/2016") == {"date": (date, False)}


def test_what_no_label_names_is_absent_whatever_the_model_says():
    typed = "Order number: 5521\nDate: 14 March 2024\nTotal  84.50"
    said = {"invoice_number": "5521", "due_date": "14 March 2024", "tax": "84.50"}
    assert set(values(typed, "invoice_number?, due_date date?, tax float?", **said).values()) == {(None, False)}


def test_a_date_that_clear_print_lacks_is_absent():
    assert values("Tea  2.00\nTotal  2.00", "date date?", date="1 May 2020") == {"date": (None, False)}


def test_labels_may_stand_over_their_values():
    typed = """
Klant     Factuurnummer   Factuurdatum   Vervaldatum
K-2201    VF-1005         8-9-2022       22-9-2022
"""
    said = {"invoice_number": "K-2201", "date": "8-9-2022", "due_date": "22-9-2022"}
    found = found_in(typed, "invoice_number, date date, due_date date", **said)
    assert [each.value for each in found.values()] == ["VF-1005", "2022-09-08", "2022-09-22"]


def test_taxes_at_two_rates_are_added_up():
    typed = "Subtotal  100.00\nGST 5%  5.00\nPST 7%  7.00\nTotal  112.00"
    found = found_in(typed, "tax float", tax="5.00")["tax"]
    assert (found.value, found.source["text"]) == (12, "5.00 + 7.00")


def test_the_issuer_is_not_the_customer():
    typed = "Bill to:\nHarbour Foods Ltd\n\n\n\nSeaview Supplies Ltd\nTotal  5.00"
    assert values(typed, "vendor", vendor="Harbour Foods Ltd") == {"vendor": ("Seaview Supplies Ltd", True)}


def test_items_that_miss_the_total_are_doubted():
    found = found_in("Tea  2.00\nCake  3.00\nTotal  9.00", "receipt")["items"]
    assert len(found.value) == len(found.source["parts"]) == 2 and "5.00" in found.doubt


def test_a_form_with_fields_of_the_users_own():
    typed = """
TO: George Baroody        DATE: 12/21/98
CC:
SUBJECT: Price list       Policy No. 77-A
Meter reading:  1,204
Fax: (336) 335-7392       Tel: (336) 335-7363
"""
    said = {"to": "George Barody", "cc": "George Baroody", "policy_number": "77-A", "meter_reading": "1204"}
    said |= {"phone": "(336) 335-7363", "subject": "price list"}
    assert values(typed, "to, cc?, subject, policy_number, meter_reading int, phone", **said) == {
        "to": ("George Baroody", False),
        "cc": (None, False),
        "subject": ("Price list", False),
        "policy_number": ("77-A", False),
        "meter_reading": (1204, False),
        "phone": ("(336) 335-7363", False),
    }


def test_another_fields_value_is_not_taken_for_an_unknown_field():
    found = found_in(TILL, "corkage float?", corkage="8.58")["corkage"]
    assert found.value is None and "labelled as the total" in found.doubt


def test_two_equal_taxes_are_not_one_printed_twice():
    twice = "Rod  5,000.00\nCGST 9%  450.00\nSGST 9%  450.00\nTotal  5,900.00"
    once = "Rod  5,000.00\nGST 9%  450.00\nTotal  5,450.00\nIncludes GST 9%  450.00"
    assert [values(each, "tax float", tax="450")["tax"] for each in (twice, once)] == [(900, False), (450, False)]


def test_a_table_of_taxes_gives_their_sum_and_not_the_total():
    typed = "SUMME EUR  28,81\nMwSt NETTO MwSt UMSATZ\nB  7%  9,49  0,66  10,15\nC  19%  15,68  2,98  18,66"
    assert values(typed, "total float, tax float", total="28,81") == {"total": (28.81, False), "tax": (3.64, False)}


def test_a_suggested_tip_is_not_paid():
    typed = "Subtotal  17.00\nTax  1.36\nTotal  18.36\nVISA  18.36\n20% (Tip $3.40  Total $21.76)"
    assert values(typed, "total float", total="21.76") == {"total": (18.36, False)}


def test_a_number_under_a_title():
    typed = "INVOICE\n# INV-0042"
    assert values(typed, "invoice_number?", invoice_number="INV-0042") == {"invoice_number": ("INV-0042", False)}


def test_a_business_card():
    typed = "Northwind Analytics\nPriya Raman\nT +44 20 7946 0321\nM +44 7700 900412\npriya@northwind.example.com"
    said = {"name": "Priya Ramen", "company": "Northwind", "phone": "+44 20 7946 0321"}
    said |= dict.fromkeys(("email", "website", "fax"), "priya@northwind.example.com")
    assert values(typed, "name, company, phone, email, website?, fax?", **said) == {
        "name": ("Priya Raman", False),
        "company": ("Northwind Analytics", False),
        "phone": ("+44 20 7946 0321", False),
        "email": ("priya@northwind.example.com", False),
        "website": (None, False),
        "fax": (None, False),
    }


@pytest.mark.parametrize(("sign", "code"), [("AU$", "AUD"), ("MX$", "MXN"), ("SG$", "SGD"), ("E£", "EGP")])
def test_letters_before_a_sign_say_whose_it_is(sign, code):
    typed = f"Acme\nWork    {sign}100.00\nTotal   {sign}100.00"
    assert values(typed, "receipt", shop="Acme", total="100.00")["currency"] == (code, False)


def test_a_comma_before_three_digits_is_doubted_where_money_has_three_decimals():
    typed = "Acme\nService    12,500 TND\nTotal    12,500 TND"
    assert found_in(typed, "receipt", shop="Acme", total="12,500")["total"].doubt
