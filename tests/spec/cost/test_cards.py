import pytest

from redline.spec.cost.cards import find_ceilings, parse_card
from redline.spec.errors import SettingError


@pytest.mark.parametrize(
    ("name", "gb_per_s"),
    [
        ("NVIDIA H100 80GB HBM3", 3203),
        ("NVIDIA H100 PCIe", 2000),
        ("h200", 4610),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 1597),
        ("rtx-pro-6000", 1792),
    ],
)
def test_a_card_is_found_by_the_words_of_its_name(name, gb_per_s):
    assert find_ceilings(name).bytes_per_s == gb_per_s * 1e9


@pytest.mark.parametrize("name", ["NVIDIA GH200 480GB", "NVIDIA RTX 6000 Ada Generation", ""])
def test_a_similar_name_is_another_card(name):
    assert find_ceilings(name) is None


def test_ceilings_can_be_given_as_numbers():
    assert parse_card("1000, 200,400") == (1e12, 2e14, 4e14)


@pytest.mark.parametrize("text", ["A1000", "1,2", "0,1,1", "nan,1,1"])
def test_an_unknown_card_is_refused_with_the_other_form(text):
    with pytest.raises(SettingError, match="like 3203,797,1463"):
        parse_card(text)
