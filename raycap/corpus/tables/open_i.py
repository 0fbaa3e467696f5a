"""A report of Open-i, which has an XML file for each study."""

from xml.etree import ElementTree

from raycap.errors import InputError

HEADER = ("ID", "uid", "Findings", "Impression", "Indication", "Comparison", "MeSH")


def is_report(text: str) -> bool:
    return "<eCitation" in text[:1000]


def rows_in(text: str, place: str) -> list[list[str]]:
    """One for each of its images, under `HEADER`."""
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise InputError(f"{place} is not whole XML: {error}.") from None
    study = next((each.get("id", "") for each in root.iter("uId")), "")
    parts = {each.get("Label", "").title(): "".join(each.itertext()) for each in root.iter("AbstractText")}
    # A term's qualifiers follow it, as in Opacity/lung/base/left.
    parts["MeSH"] = "".join(f"{(each.text or '').partition('/')[0]};" for each in root.iterfind("MeSH/major"))
    cells = [parts.get(name, "") for name in HEADER[2:]]
    return [[image.get("id", ""), study, *cells] for image in root.iter("parentImage")]
