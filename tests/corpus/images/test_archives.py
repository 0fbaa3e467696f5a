"""DICOM studies as archives hold them: with derived objects, in any order, and with any pixels."""

from unittest import mock

import imagecodecs
import numpy as np
import pytest
from pydicom import uid

import raycap
from raycap.corpus.checks.describe import check
from raycap.corpus.images.decode import decode, upright
from raycap.corpus.images.purposes import purpose_of
from raycap.corpus.images.views import decode_views, views_in
from raycap.corpus.layouts.discover import open_corpus
from raycap.explain.frames import picture_of
from raycap.steps.images.decode import Decode
from tests.corpus.images.test_dicom import dicom, item
from tests.corpus.images.test_volumes import AXIAL, nifti
from tests.corpus.saving import png, saved

ORIGINAL, SECONDARY = ["ORIGINAL", "PRIMARY"], ["DERIVED", "SECONDARY"]
CT = {"SOPClassUID": uid.CTImageStorage, "Modality": "CT"}
DX = {"SOPClassUID": uid.DigitalXRayImageStorageForPresentation, "Modality": "DX"}


def marked(mark, **fields):
    return dicom(np.full((16, 16), mark, np.uint8), **fields)


def placed(mark, height, series="1.2", **fields):
    place = {"ImageOrientationPatient": AXIAL, "ImagePositionPatient": [0, 0, height]}
    return marked(mark, SeriesInstanceUID=series, **CT | place | fields)


def axials(count=20, first=100, **fields):
    return [placed(first + height, height, **fields) for height in range(count)]


def enhanced(heights, marks, **fields):
    frames = [item(PlanePositionSequence=item(ImagePositionPatient=[0, 0, each]))[0] for each in heights]
    return dicom(
        np.broadcast_to(np.array(marks, np.uint8)[:, None, None], (len(marks), 16, 16)).squeeze().copy(),
        PerFrameFunctionalGroupsSequence=frames,
        SharedFunctionalGroupsSequence=item(PlaneOrientationSequence=item(ImageOrientationPatient=AXIAL)),
        **CT | fields,
    )


def marks(files, slots=4):
    return [int(view[0, 0, 0]) for view in views_in(decode_views(files, bytes, slots, 16))]


SCOUT = placed(1, 0, "1.3", ImageType=[*ORIGINAL, "LOCALIZER"])
DERIVED = {
    "localizers": [
        {**CT, "ImageType": [*ORIGINAL, "LOCALIZER"]},
        {"SOPClassUID": uid.MRImageStorage, "Modality": "MR", "SeriesDescription": "AAHead_Scout"},
        {"SOPClassUID": uid.MRImageStorage, "Modality": "MR", "SeriesDescription": "3-pl T2* FGRE loc"},
        {"SOPClassUID": uid.MRImageStorage, "Modality": "MR", "SeriesDescription": "3-pl T2* FGRE"},
        {"SOPClassUID": uid.MRImageStorage, "Modality": "MR", "SeriesDescription": "ASSET calibration"},
        {**CT, "ImageType": [*ORIGINAL, "AXIAL"], "SeriesDescription": "tracker"},
    ],
    "screen captures": [
        {"Modality": "CT", "ImageType": [*SECONDARY, "SCREEN SAVE"]},
        {**CT, "ImageType": [*SECONDARY, "OTHER", "CT_SOM5 PROT"]},
        {**DX, "SeriesDescription": "Dose Report"},
        {"Modality": "CR", "ConversionType": "SD"},
        {"Modality": "OT"},
        {"Modality": "CT", "ImageType": ORIGINAL, "SeriesDescription": "Exam Summary"},
    ],
    "masks and maps": [{"SOPClassUID": uid.SegmentationStorage}, {"SOPClassUID": uid.RTDoseStorage}],
    "reformats": [
        {**CT, "ImageType": [*SECONDARY, "MIP"]},
        {**CT, "ImageType": ["DERIVED", "PRIMARY", "VRT"]},
    ],
    "raw images": [{"SOPClassUID": uid.DigitalMammographyXRayImageStorageForProcessing}],
    "pictures": [
        {**DX, "ImageType": SECONDARY},
        {**DX, "ImageType": ["DERIVED", "PRIMARY"], "SeriesDescription": "Skeletal survey"},
        {"Modality": "CR", "ConversionType": "WSD"},
        {"SOPClassUID": uid.MRImageStorage, "Modality": "MR", "ImageType": ["DERIVED", "PRIMARY", "ADC"]},
        {**CT, "SeriesDescription": "Low dose chest, local protocol"},
    ],
}
PLAIN = [None, uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.ExplicitVRBigEndian]


@pytest.mark.parametrize("syntax", PLAIN)
def test_an_objects_purpose_is_known_from_its_header(syntax):
    for purpose, kinds in DERIVED.items():
        assert [purpose_of(marked(1, syntax=syntax, **each)) for each in kinds] == [purpose] * len(kinds)


def test_derived_objects_take_no_view_unless_nothing_else_is_there():
    others = [marked(2, **each) for name, kinds in DERIVED.items() if name != "pictures" for each in kinds]
    assert marks([SCOUT, *others, *axials()]) == [102, 107, 112, 117]
    screen = marked(3, **DERIVED["screen captures"][0])
    assert marks([screen, SCOUT]) == [1] and marks([screen]) == [3]
    assert marks([marked(4, **DX, ImageType=ORIGINAL), marked(5, **DX, ImageType=SECONDARY)]) == [4, 5]


def test_a_stray_original_does_not_displace_a_study_of_reformats():
    assert marks([marked(9, **CT), *axials(ImageType=SECONDARY)]) == [9, 103, 110, 116]


def test_check_notes_what_is_passed_over_and_does_not_reject_it(tmp_path):
    files = {f"A1/{number}.dcm": content for number, content in enumerate(axials(3))}
    files |= {"A1/scout": SCOUT, "A1/mask.dcm": marked(1, SOPClassUID=uid.SegmentationStorage)[:-99]}
    files |= {"A2/scout.dcm": SCOUT, "reports.csv": "accession,report\nA1,Clear.\nA2,Clear.\n"}
    report = check(open_corpus(saved(tmp_path, files)))
    notes = " ".join(report["notes"])
    assert "Passed over 2 derived DICOM objects (masks and maps: 1, localizers: 1)" in notes
    assert "Models see 1 derived DICOM objects (localizers: 1)" in notes and not report["rejects"]


def test_frames_go_by_position():
    order = np.random.default_rng(0).permutation(20).tolist()
    volume = enhanced(order, [100 + each for each in order])
    assert marks([volume]) == [102, 107, 112, 117] and upright(volume).getpixel((0, 0)) == 110
    halves = [enhanced(part, [100 + each for each in part]) for part in (order[:9], order[9:])]
    singles = [enhanced([each], [100 + each]) for each in order]
    assert marks(halves) == marks(singles) == [102, 107, 112, 117]


def diffusion(values=(0, 500, 1000)):
    """The mark's hundreds are the b-value's turn. The files' numbers follow nothing."""
    numbers = iter(np.random.default_rng(0).permutation(10 * len(values)).tolist())
    return [
        placed(turn * 100 % 240 + height + 1, height, DiffusionBValue=value, InstanceNumber=next(numbers))
        for turn, value in enumerate(values)
        for height in range(10)
    ]


def test_repeated_positions_are_several_stacks():
    assert marks(diffusion()) == [3, 8, 106, 206]
    assert marks([enhanced([0, 0, 1, 1, 2, 2], [10, 20, 11, 21, 12, 22])], 2) == [11, 21]


def test_repeats_do_not_crowd_out_another_series():
    assert marks([*diffusion(range(6)), *axials(3, 250, series="1.9")]) == [6, 106, 206, 251]


def test_a_film_an_overlap_and_a_second_export_are_one_stack():
    film = [placed(100 + number, 0, InstanceNumber=number) for number in range(20)]
    files = axials()
    assert marks(film) == marks(files + files) == [102, 107, 112, 117]
    assert marks([*files, placed(200, 19, InstanceNumber=1)]) == [102, 107, 113, 118]


OBLONG = np.full((16, 8), 200, np.uint8)
SPACINGS = {
    "PixelSpacing": [0.5, 1],
    "ImagerPixelSpacing": [0.1, 0.2],
    "PixelAspectRatio": [1, 2],
    "SharedFunctionalGroupsSequence": item(PixelMeasuresSequence=item(PixelSpacing=[1, 2])),
}


@pytest.mark.parametrize("name", SPACINGS)
def test_pixel_spacing_counts_where_the_shape_is_kept(name):
    content = dicom(OBLONG, **{name: SPACINGS[name]})
    assert all(decode(content, 16, fit).min() == 200 for fit in ("pad", "shrink"))
    assert decode_views([content], bytes, 1, 16, "pad").min() == 200
    picture, original = picture_of(content, 32)
    assert picture.size == (32, 32) and original == upright(content).size == (8, 16)


@pytest.mark.parametrize("spacing", [[0, 0], [1, 1], [1, 1000], [1], None])
def test_a_spacing_that_says_nothing_leaves_the_pixels_square(spacing):
    assert np.array_equal(
        decode(dicom(OBLONG, PixelSpacing=spacing), 16, "pad"), decode(dicom(OBLONG), 16, "pad")
    )


@pytest.mark.parametrize("codes", ["LPS", "AIL"])
def test_a_volumes_oblong_voxels_count_too(codes):
    assert decode(nifti(codes, (2, 1, 4), body=np.stack([OBLONG] * 3)), 16, "pad").min() == 200


LEVELS = np.random.default_rng(0).integers(0, 4096, (32, 32)).astype(np.uint16)
CODECS = {
    uid.ExplicitVRLittleEndian: None,
    uid.DeflatedExplicitVRLittleEndian: None,
    uid.RLELossless: None,
    uid.JPEGLosslessSV1: lambda cells: imagecodecs.jpeg8_encode(cells, lossless=True, bitspersample=16),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: lambda cells: imagecodecs.jpeg2k_encode(cells, codecformat="J2K", reversible=True),
}


def in_cells(cells, syntax, high, signed=False):
    frame = CODECS[syntax] and CODECS[syntax](cells)
    fields = {"BitsStored": 12, "HighBit": high, "PixelRepresentation": int(signed)}
    return dicom(
        cells, syntax=syntax, frame=frame, WindowCenter=2048 * (not signed), WindowWidth=4096, **fields
    )


def shows_the_levels(content):
    return np.abs(np.asarray(upright(content)) - LEVELS / 4095 * 255).max() <= 0.501


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("high", [11, 13, 15])
@pytest.mark.parametrize("syntax", CODECS, ids=lambda syntax: syntax.keyword)
def test_only_the_stored_bits_are_the_picture(syntax, high, signed):
    stored = (LEVELS ^ 2048 * signed) << (high - 11)
    overlay = LEVELS.T * np.uint16(17) & ~np.uint16(4095 << (high - 11))
    assert shows_the_levels(in_cells(stored | overlay, syntax, high, signed))


def test_a_high_bit_that_the_pixels_belie_shifts_nothing():
    assert shows_the_levels(in_cells(LEVELS, uid.ExplicitVRLittleEndian, 15))
    coarse = LEVELS & 0xFF0
    frame = imagecodecs.jpeg2k_encode(coarse, codecformat="J2K", reversible=True, bitspersample=12)
    shallow = dicom(
        coarse,
        bits=12,
        syntax=uid.JPEG2000Lossless,
        frame=frame,
        HighBit=15,
        WindowCenter=2048,
        WindowWidth=4096,
    )
    assert np.array_equal(upright(shallow), upright(dicom(coarse, WindowCenter=2048, WindowWidth=4096)))


STORED = {
    "a localizer": (lambda: [SCOUT, *axials(5)], {}, True),
    "a localizer that had no view": (lambda: [SCOUT, *axials(5)], {"views": 1}, False),
    "a series": (lambda: [*axials(5), png(0)], {}, False),
    "a series that was exported twice": (lambda: 2 * axials(8), {}, False),
    "frames out of order": (lambda: [enhanced([1, 0, 2], [1, 2, 3])], {}, True),
    "frames in order": (lambda: [enhanced([0, 1, 2], [1, 2, 3])], {}, False),
    "repeats": (diffusion, {}, True),
    "padded oblong pixels": (lambda: [dicom(OBLONG, PixelSpacing=[1, 2])], {"shape": "pad"}, True),
    "stretched oblong pixels": (lambda: [dicom(OBLONG, PixelSpacing=[1, 2])], {}, False),
    "high bits": (lambda: [in_cells(LEVELS << 4, uid.RLELossless, 15)], {}, True),
    "low bits": (lambda: [in_cells(LEVELS, uid.JPEGLSLossless, 11)], {}, False),
}


@pytest.mark.parametrize("case", STORED)
def test_only_what_an_earlier_release_showed_wrongly_is_decoded_again(tmp_path, direct, case):
    contents, settings, was_wrong = STORED[case]
    files = {f"test/A1/{number}.dcm": content for number, content in enumerate(contents())}
    data = saved(tmp_path / "data", files | {"test_captions.csv": "study,report\nA1,Clear.\n"})
    job = {"steps": {"pixels": {"use": "decode", "size": 16, **settings}}}
    with mock.patch.object(Decode, "corrections", ()):
        raycap.run(job, data=data, out=tmp_path / "run")
    assert raycap.run(job, data=data, out=tmp_path / "run")["computed"] == ["pixels"] * was_wrong
