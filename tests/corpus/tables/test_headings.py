"""The headings that reports really have."""

import pytest

from raycap.corpus.layouts.discover import open_corpus
from raycap.corpus.tables.columns import Columns
from raycap.corpus.tables.sections import Sections
from tests.corpus.saving import png, saved

BOTH = ["Findings", "Impression"]
TOP = "   WET READ: ___ Maybe a mass.\n      FINAL REPORT\n INDICATION:  ___ with cough.\n \n"


@pytest.mark.parametrize(
    "report",
    [
        " FINDINGS:  A mass.\n \n CONCLUSION:  Cancer.\n",
        " CHEST, TWO VIEWS:  A mass.\n \n IMPRESSION:  Cancer.\n",
        " PA AND LATERAL CHEST RADIOGRAPHS (2 VIEWS):  A mass.\n \n OPINION:  Cancer.\n",
        " PORTABLE CHEST: 1/2/2020 0830 hours\n TECHNIQUE: AP.\n OBSERVATIONS: A mass.\n IMPRESSION: Cancer.",
        " FINDINGS:  A mass.\n \n REFERENCE EXAM:  ___\n \n IMPRESSION:  Cancer.\n \n COMMENT:  Told.",
        " FINDINGS:  A mass.\n \n BILLING CODE:  7\n \n IMPRESSION:  Cancer.\n DISPOSITION: Home.",
        " FINDINGS:  A mass.\n IMPRESSION:  Cancer.\n END OF IMPRESSION\n SUMMARY: 2-ABNORMAL\n",
        " FINDNGS:  A mass.\n \n IMPRESSON:  Cancer.\n",
        " CLINICAL FINDINGS: Pain.\n CT FINDINGS: A mass.\n FINAL IMPRESSION: Cancer.\n",
        " PROVISIONAL FINDINGS IMPRESSION (PFI): None.\n FINDINGS: A mass.\n IMPRESSION: Cancer.\n",
        "FINDINGS: A mass. BILLING CODE: 7. IMPRESSION: Cancer. SEEN BY: Dr A",
        "Findings:\r\nA mass.\r\n\r\nBilling Code: 7\r\n\r\nConclusions:\r\nCancer.\r\nDictated by: Dr A",
        "## Findings\nA mass.\n\n**Impression:** Cancer.\n",
        "Findings - A mass.\nImpression - Cancer.\n______\nElectronically signed by Dr A at 10:30",
        "[FINDINGS] A mass.\n[TECHNIQUE] Plain.\n[IMPRESSION] Cancer.",
        "1. FINDINGS: A mass.\n2. IMPRESSION: Cancer.",
        "REPORT: A mass.\nIMP: Cancer.",
        "- Findings: A mass.\n- Impression/Plan: Cancer.",
        "FINDINGS\nA mass.\n\nCLINICAL NOTE\nCough.\n\nFINAL IMPRESSION\nCancer.\n\nDISPOSITION\n\nHome.",
    ],
)
def test_synonyms_count_and_any_heading_ends_a_section(report):
    assert Sections(BOTH).of(TOP + report) == "A mass. Cancer."


@pytest.mark.parametrize(
    "findings",
    [
        "No change.\nLUNGS: Clear.\nLINES AND TUBES: None.\nBONES/SOFT TISSUES: Normal.",
        "\nSELLA: Normal.\nCLIVUS: Normal.",
        "Normal.\nSella: Normal.\nComparison is made with the last: no change.",
        "THE LESIONS ARE AS\nFOLLOWS: ONE CYST.",
        "There are two\nfindings; one is a cyst, which was\nsigned by nobody.",
        "\n1. A cyst.\n2. Recommendation: a CT.\n3. A stone.",
        "A tube was placed.\nAT 10:30 it had moved.",
    ],
)
def test_a_sections_own_paragraphs_stay_in_it(findings):
    report = f"FINDINGS: {findings}\nIMPRESSION: Benign.\nBI-RADS: 2"
    assert Sections(BOTH).of(report).split() == f"{findings} Benign. BI-RADS: 2".split()


def test_a_note_counts_the_headings_that_are_not_understood_and_a_job_can_ask_for_them(tmp_path):
    files = {f"train/{name}.png": png(1) for name in "ab"}
    files |= {f"train/{name}.txt": "FINDINGS: A mass.\nVERDICT: Cancer." for name in "ab"}
    corpus = open_corpus(saved(tmp_path, files), Columns(sections=BOTH))
    assert corpus.labels("train", "captions")["a"] == "A mass."
    assert "are not understood: VERDICT (2)" in " ".join(corpus.notes)
    corpus = open_corpus(tmp_path, Columns(sections=["Findings", "Verdict"]))
    assert corpus.labels("train", "captions")["a"] == "A mass. Cancer." and not corpus.notes


@pytest.mark.parametrize("heading", ["FINDINGS", "OBSERVATIONS"])
def test_the_findings_go_on_after_a_remark_among_their_paragraphs(heading):
    report = f"{heading}:\nRIGHT BREAST: A mass.\nNOTE: Told.\nLEFT BREAST: A cyst.\nSKIN: Thin."
    report += "\nIMPRESSION: Benign."
    expected = "RIGHT BREAST: A mass. LEFT BREAST: A cyst. SKIN: Thin. Benign."
    assert Sections(BOTH).of(report + "\nADDENDUM: None.\nCHEST: Another day's.") == expected
