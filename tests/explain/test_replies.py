import pytest

from raycap.explain.regions import Region
from raycap.explain.replies import BadReply, regions_from
from raycap.explain.terms import Term

TERMS = [Term("cyst", (0, 4), "C5"), Term("rib", None)]
ENTRY = '{"term": "Cyst", "box": [100, 200, 500.0, 1000], "uncertain": true, "note": "dark"}'


@pytest.mark.parametrize(
    "reply", [f"[{ENTRY}]", f"Here [1]:\n```json\n[{ENTRY}, {ENTRY}]\n```", f'{{"boxes": [{ENTRY}]}}', ENTRY]
)
def test_a_reply_is_read_through_its_wrapping(reply):
    expected = Region("cyst", (0.1, 0.2, 0.5, 1.0), uncertain=True, cui="C5", method="vlm")
    assert regions_from(reply, TERMS, 1000) == [expected]


@pytest.mark.parametrize(
    "reply",
    [
        "I cannot see a cyst.",
        "[]",
        "3",
        f"[{ENTRY}, {ENTRY[:20]}",
        "[" * 100_000,
        ENTRY.replace("Cyst", "liver"),
        *(
            f'[{{"term": "rib", "box": {box}}}]'
            for box in (
                "[1, 2, 3]",
                "[5, 5, 5, 9]",
                "[9, 1, 2, 9]",
                "[-1, 0, 5, 5]",
                "[0, 0, 5, 1001]",
                "[0, 0, NaN, 5]",
                '["0", "0", "5", "5"]',
                "[0, 0, true, 5]",
                "[0.1, 0.1, 0.5, 0.5]",
                f"[0, 0, 5, {'9' * 400}]",
            )
        ),
    ],
    ids=lambda reply: reply[:45],
)
def test_a_bad_reply_is_refused(reply):
    with pytest.raises(BadReply):
        regions_from(reply, TERMS, 1000)
