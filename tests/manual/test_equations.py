"""TeX becomes MathML when the site is built."""

from xml.etree.ElementTree import fromstring

import pytest
from markdown import markdown

from manual.equations import BadEquation, MathML


def converted(text):
    settings = {"pymdownx.arithmatex": {"generic": True}}
    page = markdown(text, extensions=["tables", "pymdownx.arithmatex", MathML()], extension_configs=settings)
    return fromstring(f"<page>{page}</page>")


def test_equations_convert_in_a_line_a_table_and_a_block_but_not_in_code():
    page = converted("So $a_1 < b_1$ and `$c$`.\n\n| $\\gamma$ |\n|---|\n| x |\n\n$$\n\\frac{1}{2} \\log x\n$$")
    inline, in_table, block = page.iter("math")
    assert "".join(inline.itertext()) == "a1<b1" and "".join(in_table.itertext()) == "γ"
    assert block.get("display") == "block" and block.find(".//mfrac") is not None
    assert page.find(".//code").text == "$c$"


def test_an_equation_may_wrap_between_its_terms_but_not_inside_brackets():
    (math,) = converted("$$y = -r + (1 - d)^2 - v,$$").iter("math")
    assert ["".join(piece.itertext()) for piece in math] == ["y=", "−r+", "(1−d)2−", "v,"]


def test_equations_side_by_side_wrap_only_between_them():
    (math,) = converted(r"$$y = r + v, \qquad L = y - q$$").iter("math")
    assert ["".join(piece.itertext()) for piece in math] == ["y=r+v,", "L=y−q"]


@pytest.mark.parametrize("tex", [r"\gama", r"\frac{1}{2"])
def test_wrong_tex_is_refused_and_quoted(tex):
    with pytest.raises(BadEquation) as refusal:
        converted(f"${tex}$")
    assert tex in str(refusal.value)
