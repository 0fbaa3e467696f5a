import gzip

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raycap
from raycap.corpus.images import basics
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import upright
from raycap.corpus.images.stacks import View, chosen
from raycap.corpus.images.views import decode_views
from raycap.corpus.layouts.discover import open_images
from raycap.store.folder import Folder
from raycap.store.shards import Shard, read_all
from tests.corpus.images.test_dicom import DEEP, RAMP, dicom
from tests.corpus.saving import png, saved

# Hounsfield units, by how far a voxel lies towards the head, the back and the patient's left.
BODY = np.random.default_rng(0).integers(-1000, 1500, (16, 16, 16)).astype(np.int16)
AXIAL = [1, 0, 0, 0, 1, 0]


def ct(units, **fields):
    return dicom(
        (units + 1024).astype(np.uint16), Modality="CT", RescaleSlope=1, RescaleIntercept=-1024, **fields
    )


def series(body=BODY, name="1.2.3"):
    """Neither the files' order nor their numbers follow the anatomy."""
    return [
        ct(
            body[height],
            SeriesInstanceUID=name,
            InstanceNumber=number,
            ImageOrientationPatient=AXIAL,
            ImagePositionPatient=[0, 0, 2.5 * int(height) - 20],
        )
        for number, height in enumerate(np.random.default_rng(1).permutation(len(body)))
    ]


def nifti(codes="LPS", steps=(1, 1, 1), kind=nibabel.Nifti1Image, body=BODY):
    """`steps` are towards the left, the back and the head. nibabel stores the voxels in the order `codes`."""
    image = kind(body.T, np.diag([-steps[0], -steps[1], steps[2], 1.0]))
    turns = nibabel.orientations
    return image.as_reoriented(turns.ornt_transform(*map(turns.axcodes2ornt, ("LPS", codes)))).to_bytes()


def through(units, level, width):
    return np.interp(units, [level - width / 2, level + width / 2], [0, 255])


def row_of(files, slots, window="bone"):
    return decode_views(files, bytes, slots, 16, window=window)


def close(pixels, wanted):
    return pixels.shape == wanted.shape and np.abs(pixels - wanted).max() <= 0.501


@pytest.mark.parametrize(
    "files",
    [
        series(),
        [ct(BODY)],
        [gzip.compress(nifti())],
        [nifti("RAS", kind=nibabel.Nifti2Image)],
        [nifti("IRP")],
        [nifti("AIL", body=np.stack([BODY, 0 * BODY]))],
    ],
    ids=["series", "frames", "gzipped", "nifti-2", "turned", "in time"],
)
def test_one_body_gives_the_same_slices_however_it_is_stored(files):
    assert close(row_of(files, 4)[..., 0], through(BODY[[2, 6, 10, 14]], 400, 1800))
    assert close(row_of(files, 1)[0, ..., 0], through(BODY[8], 400, 1800))


@pytest.mark.parametrize("codes", ["RAS", "PIL"])
def test_thick_slices_are_shown_as_they_were_acquired_with_the_head_at_the_top(codes):
    coronal, sagittal = (np.asarray(upright(nifti(codes, steps), "bone")) for steps in ((1, 4, 1), (4, 1, 1)))
    assert close(coronal, through(BODY[::-1, 8, :], 400, 1800))
    assert close(sagittal, through(BODY[::-1, :, 8], 400, 1800))


def test_three_windows_are_the_channels_and_other_modalities_keep_their_own(tmp_path):
    files = {"a.dcm": ct(BODY[0], WindowCenter=0, WindowWidth=9), "x.dcm": dicom(DEEP, Modality="DX")}
    three = ["lung", "soft_tissue", {"level": 100, "width": 20}]
    wanted = np.dstack([through(BODY[0], *each) for each in ((-600, 1500), (40, 400), (100, 20))])
    assert close(raycap.read_image(saved(tmp_path, files) / "a.dcm", window=three), wanted)
    assert np.array_equal(raycap.read_image(tmp_path / "x.dcm", window=three), RAMP)
    for wrong in ("lungs", three[:2], {"level": 1, "width": 0}):
        with pytest.raises(raycap.InputError, match=r"one window or three.*soft_tissue"):
            raycap.read_image(tmp_path / "a.dcm", window=wrong)


def test_radiographs_of_one_series_stay_apart_and_unused_slots_are_black():
    files = [dicom(RAMP[:, :16] * factor, SeriesInstanceUID="1.2") for factor in (0, 3, 5)]
    row = row_of([*files, png(0)], 5)
    assert [int(each.max()) for each in row] == [45, 75, 255, 0, 0]
    with pytest.raises(Unreadable, match=r"^image 2 of 2: damaged"):
        row_of([files[1], png(0)[:100]], 4)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.integers(1, 12))
def test_slots_are_shared_fairly_and_no_slice_comes_twice(lengths, slots):
    views = chosen([[View(file, n) for n in range(length)] for file, length in enumerate(lengths)], slots)
    assert views == sorted(set(views)) and len(views) == min(slots, sum(lengths))
    shares = [sum(view.file == file for view in views) for file in range(len(lengths))]
    assert all(
        share == length or share >= max(shares) - 1 for share, length in zip(shares, lengths, strict=True)
    )


def test_a_bad_volume_has_a_reason(monkeypatch):
    colour = nibabel.Nifti1Image(np.zeros((2, 2, 2), np.complex64), np.eye(4)).to_bytes()
    for content, reason in (
        (nifti()[:900], "damaged NIfTI"),
        (gzip.compress(nifti())[:900], "damaged NIfTI"),
        (gzip.compress(b"text"), "unsupported: a gzip"),
        (colour, "unsupported: a NIfTI"),
    ):
        with pytest.raises(Unreadable, match=reason):
            upright(content)
    monkeypatch.setattr(basics, "MAX_BYTES", 5000)
    with pytest.raises(Unreadable, match="more than 5,000 bytes"):
        upright(gzip.compress(nifti()))


def test_a_job_takes_slices_through_its_window(tmp_path, direct):
    data = saved(tmp_path / "data", {"one.NII.gz": gzip.compress(nifti()), "two.dcm": ct(BODY[3])})
    assert open_images(data).splits["new"].ids == ["one", "two"]
    job = {"steps": {"pixels": {"use": "decode", "size": 16, "window": "lung", "views": 2}}}
    raycap.run(job, data=data, out=tmp_path / "run")
    (folder,) = tmp_path.glob("run/steps/decode-*")
    ids, rows = read_all([Shard(Folder(folder), 0, False)])
    wanted = through(np.stack([BODY[[4, 12]], [BODY[3], np.full((16, 16), -9999)]]), -600, 1500)
    assert ids == ["one", "two"] and close(np.asarray(rows)[..., 0], wanted)
