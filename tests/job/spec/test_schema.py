import pytest

from raycap.errors import InputError
from raycap.job.graph import build_graph
from raycap.job.spec.bundled import BUNDLED
from raycap.job.spec.files import overridden, parse_assignments, read_job
from raycap.job.spec.schema import validate

DEMO = read_job(BUNDLED / "demo.yaml")


def changed(*assignments):
    return validate(overridden(DEMO, parse_assignments(assignments)))


@pytest.mark.parametrize(
    "path",
    sorted(path for path in BUNDLED.rglob("*.yaml") if path.parent.name != "parts"),
    ids=lambda path: path.name,
)
def test_every_bundled_job_is_valid(path):
    document = read_job(path)
    assert document["format"] == 1
    assert (graph := build_graph(validate(document))).scorers or graph.embedded


def test_set_reaches_any_depth_and_keeps_a_steps_own_defaults():
    job = changed("steps.captions.beams=5", "tagger.train={epochs: 2}", "captioner.lora.dropout=1e-3")
    assert (job.steps["captions"].beams, job.steps["captioner"].lora.dropout) == (5, 0.001)
    assert (job.steps["tagger"].train.epochs, job.steps["tagger"].train.schedule) == (2, "plateau")


def test_set_changes_one_user_of_a_shared_block(tmp_path):
    (tmp_path / "job.yaml").write_text("steps:\n  a: &both {use: decode, size: 32}\n  b: *both\n")
    steps = validate(overridden(read_job(tmp_path / "job.yaml"), {"a.size": 64})).steps
    assert (steps["a"].size, steps["b"].size) == (64, 32)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("captions.beems=2", r"steps\.captions\.beems: unknown field\. Did you mean 'beams'"),
        ("tagger.train.Epoch=2", r"steps\.tagger\.train\.Epoch: unknown field\. Did you mean 'epochs'"),
        ("caption.beams=2", "no step or field 'caption'. Did you mean 'captions'"),
        ("captions.use=captoin", "no step kind 'captoin'. Did you mean 'caption'"),
        ("captions.beams=0", r"steps\.captions\.beams: .*greater than or equal to 1, not 0"),
        ("captions.beams=true", r"steps\.captions\.beams: .*number"),
        ("captions.candidates=9", "9 candidates need as many beams"),
        ("captions.beams.x=1", "'beams' is a value"),
        ("captions.beams", "path=value"),
        ("captioner.precision=fp16", "fp16 overflows in T5"),
        ("scores.model=taggr", r"steps\.scores\.model: there is no step 'taggr'. Did you mean 'tagger'"),
        ("scores.model=captioner", "needs tagger, and 'captioner' yields captioner"),
        ("submit.captions=concepts", "no step 'concepts' yields captions"),
        ("format=2", "Upgrade raycap"),
    ],
)
def test_a_mistake_is_refused_with_its_place(assignment, message):
    with pytest.raises(InputError, match=message):
        build_graph(changed(assignment))


def test_tokens_of_another_model_are_refused():
    with pytest.raises(InputError, match="model comes from 'other', but its features from 'base'"):
        build_graph(changed("steps.other={use: tiny_instructblip}", "captions.model=other"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps:\n  a: {use: decode}\n  a: {use: decode}\n", "line 3: 'a' is given twice"),
        ("steps: {a: [\n", "line 2"),
        ("- a\n", "not a job file"),
        ("a: !!python/name:os.getcwd\n", "line 1"),
        ("a: " + "[" * 5000 + "]" * 5000, "nests more than"),
        ("a: &a [*a]", "nests more than"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)),
            "more than 100,000",
        ),
        ("#" * 2**21, "the limit for a job file"),
    ],
    ids=range(8),
)
def test_a_faulty_file_is_refused(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_job(tmp_path / "job.yaml")


def test_a_repeated_step_repeats_what_follows_it():
    nodes = build_graph(changed("tagger.repeat=3")).nodes
    members = [nodes[f"concepts[{number}]"].input("scores").input("model") for number in (1, 2, 3)]
    assert [member.step.train.seed for member in members] == [0, 1, 2]
    assert "pixels" in nodes
