"""A Markdown extension that turns TeX into MathML, which a browser draws with no script and no network."""

from xml.etree.ElementTree import Element, SubElement, fromstring, tostring

from markdown import Extension, Markdown
from markdown.treeprocessors import Treeprocessor
from math_core import LatexError, LatexToMathML

BREAK_AFTER = set("=≈≤≥←+−,")
OPENING, CLOSING = set("([{"), set(")]}")
PRIMES = set("′″‴")
SCRIPTED = ("msub", "msup", "msubsup")
QQUAD = "2em"
AXIS = 0.25  # em above the baseline, on which brackets are centred


class BadEquation(Exception):
    """A page has TeX that cannot be converted."""


def free_big_brackets(math: Element) -> None:
    """Chromium sinks a big bracket that bears an exponent. So an invisible box as tall as the bracket bears it."""
    for parent in list(math.iter()):
        for script in [child for child in parent if child.tag in SCRIPTED and child[0].get("minsize")]:
            if parent.tag in ("math", "mrow", "mtd"):
                bracket = script[0]
                half = float(bracket.attrib["minsize"].removesuffix("em")) / 2
                script[0] = Element("mspace", height=f"{half + AXIS:.2f}em", depth=f"{half - AXIS:.2f}em")
                parent.insert(list(parent).index(script), bracket)


def mark_primes(math: Element) -> None:
    """The font's ordinary prime is already small and raised, so manual.css enlarges and lowers one in an exponent."""
    for sign in math.iter("mo"):
        if sign.text in PRIMES:
            sign.set("class", "prime")


def in_pieces(math: Element) -> None:
    """Chromium breaks no equation into lines. So group its terms, and manual.css lets the groups wrap."""
    signs, depth = list(math), 0
    del math[:]
    piece = SubElement(math, "mrow")
    if any(sign.get("width") == QQUAD for sign in signs):  # equations side by side, which each stay whole
        math.set("class", "several")
        for sign in signs:
            if sign.get("width") == QQUAD:
                piece = SubElement(math, "mrow")
            else:
                piece.append(sign)
        return
    for sign in signs:
        piece.append(sign)
        base = sign[0] if sign.tag in SCRIPTED else sign
        depth += (base.text in OPENING) - (base.text in CLOSING)
        is_unary = sign.get("lspace") == "0"
        if depth == 0 and sign.text in BREAK_AFTER and not is_unary and sign is not signs[-1]:
            piece = SubElement(math, "mrow")


def mathml(tex: str, is_block: bool) -> str:
    try:
        text = LatexToMathML(fancy_error=False).convert_with_local_state(tex, displaystyle=is_block)
    except LatexError as error:
        raise BadEquation(f"Cannot convert the equation {tex}: {error}") from None
    math = fromstring(text.replace("&ApplyFunction;", "\N{FUNCTION APPLICATION}"))  # XML lacks HTML's entities
    free_big_brackets(math)
    mark_primes(math)
    in_pieces(math)
    math.set("alttext", tex.strip())
    return tostring(math, encoding="unicode", short_empty_elements=False)


class ConvertEquations(Treeprocessor):
    """Arithmatex has found the equations, and put the TeX of each between \\( \\) or \\[ \\]."""

    def run(self, root: Element) -> None:
        for box in root.iterfind(".//*[@class='arithmatex']"):
            if box.text and box.text.startswith(("\\(", "\\[")):
                box.text = self.md.htmlStash.store(mathml(box.text[2:-2], is_block=box.tag == "div"))


class MathML(Extension):
    def extendMarkdown(self, md: Markdown) -> None:
        md.treeprocessors.register(ConvertEquations(md), "mathml", 15)  # after the inline equations are found
