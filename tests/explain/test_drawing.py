import numpy as np
from PIL import Image

from raycap.explain.drawing import GREY, PALETTE, draw_boxes, draw_heat, label_of
from raycap.explain.heat import region_of, smoothed
from raycap.explain.regions import WHOLE, Region
from raycap.explain.terms import Term


def test_frames_are_grey_doubt_is_dotted_and_labels_match_their_boxes():
    regions = [
        Region("CT", WHOLE, modality=True),
        Region("cyst", (0.1, 0.3, 0.4, 0.8)),
        Region("rib", (0.5, 0.3, 0.9, 0.8), uncertain=True),
    ]
    drawn = np.asarray(draw_boxes(Image.new("L", (400, 200)), regions))
    grey, first, second = ((drawn == colour).all(-1) for colour in (GREY, *PALETTE[:2]))
    assert grey[0, 40:].all() and grey[-1].all() and grey[:, 0].all() and grey[:, -1].all()
    assert first[159, 40:160].all() and first[60:160, 40].all() and not drawn[70:150, 50:150].any()
    for edge in (second[159, 200:360], second[60:160, 359]):
        assert 0.4 < edge.mean() < 0.65 and np.count_nonzero(np.diff(edge)) > 20
    for colour, left in ((first, 40), (second, 200)):
        assert 0.5 < colour[40:60, left : left + 20].mean() < 1


def test_labels_of_boxes_in_one_corner_all_show():
    regions = [Region(term, (0, 0, 0.001, 0.001)) for term in ("one", "two\nlines", "é" * 500)]
    drawn = np.asarray(draw_boxes(Image.new("L", (200, 200)), regions))
    assert all((drawn == colour).all(-1).sum() > 200 for colour in PALETTE[:3])


def test_a_label_names_the_model_and_its_confidence_and_a_term_with_no_place_gets_no_box():
    placed, absent = (
        region_of(Term("cyst", None), smoothed(cells), WHOLE, "cam", 0.931, 0.5)
        for cells in (np.eye(8), np.zeros((8, 8)))
    )
    assert (label_of(placed), label_of(absent)) == ("cyst (tagger 0.93)", "cyst (no place found)")
    drawn = np.asarray(draw_boxes(Image.new("L", (400, 200)), [absent]))
    assert drawn[:21].any() and not drawn[21:].any()


def test_a_heat_tile_is_hot_at_the_peak():
    cells = np.zeros((8, 8))
    cells[1, 6] = 1
    region, picture = (
        region_of(Term("cyst", None), smoothed(cells), WHOLE, "cam", 1, 0.5),
        Image.new("L", (256, 128)),
    )
    red = np.asarray(draw_heat(picture, [region]))[-128:, :, 0]
    assert red[24, 200] > 150 and red[100, 40] < 10
    assert draw_heat(picture, [Region("CT", WHOLE, modality=True)]) is None
