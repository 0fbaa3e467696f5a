"""The typed form of a job file."""

import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from raycap.corpus.splits import Holdout, Resplit
from raycap.corpus.tables.columns import Columns
from raycap.engine.resources import DeviceName, Resources
from raycap.errors import InputError, suggest
from raycap.job.rejects import MAX_REJECTS
from raycap.job.spec.report_settings import Report
from raycap.metrics.registry import (
    PROFILES,
    find_metric,
    is_always_scored,
    metric_named,
    of_labels_in,
    reported,
    require_caption_metrics,
)
from raycap.metrics.settings import MetricModels
from raycap.settings import Settings
from raycap.steps.core.contract import Step
from raycap.steps.kinds import KINDS, find_kind

JOB_FORMAT = 1
MAX_CONFIGURATIONS = 1_000_000
_STEP_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_Bound = Annotated[int, Field(ge=-(2**53), le=2**53)]


class Dimension(Settings):
    """The values that a sweep tries for one setting. A plain list means `choice`."""

    choice: list[Any] | None = Field(None, min_length=1)
    """The values to try."""
    uniform: tuple[float, float] | None = None
    """[low, high], between which a number is drawn evenly."""
    log_uniform: tuple[float, float] | None = None
    """[low, high], between which a number is drawn evenly on a log scale."""
    integer: tuple[_Bound, _Bound] | None = None
    """[low, high] for a whole number, both ends included."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in type(self).model_fields) != 1:
            raise ValueError("give one of choice, uniform, log_uniform and integer")
        bounds = self.uniform or self.log_uniform or self.integer
        if bounds and (bounds[0] > bounds[1] or (self.log_uniform and bounds[0] <= 0)):
            raise ValueError("bounds are [low, high], and above 0 for log_uniform")
        return self


def _listed_is_choice(given: Any) -> Any:
    return {"choice": given} if isinstance(given, list) else given


_Values = Annotated[
    Dimension, BeforeValidator(_listed_is_choice, json_schema_input_type=Dimension | list[Any])
]


class Asha(Settings):
    grace_epochs: int = Field(1, ge=1)
    """The epochs that every trial trains for before it can be stopped."""
    reduction: int = Field(3, ge=2)
    """At each round of stopping, one trial in this many goes on."""


class Sweep(Settings):
    space: dict[str, _Values] = Field(min_length=1)
    """The values to try for each setting, by its path, such as `captions.beams`."""
    maximize: str
    """STEP.METRIC, which is measured on dev if the job has `resplit`, and otherwise on valid."""
    search: Literal["auto", "grid", "random", "optuna"] = "auto"
    """How configurations are chosen. `auto` tries the whole grid if every setting is discrete. Otherwise it
    uses Optuna, or random draws for a sweep in memory."""
    trials: int = Field(20, ge=1, le=MAX_CONFIGURATIONS)
    """How many configurations `random` and `optuna` try."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Seeds the search."""
    asha: Asha | None = None
    """Stop trials early whose validation loss lags behind the others'."""
    at_once: int | None = Field(None, ge=1)
    """How many trials run at a time. By default, as many as fit."""


class Submit(Settings):
    """The steps whose predictions are submitted. By default, the last of each kind that reads no gold."""

    concepts: str | None = None
    """The step whose concepts are submitted."""
    captions: str | None = None
    """The step whose captions are submitted."""


def _no_secret(place: str) -> str:
    if holds_secret(place):
        raise ValueError("a job is stored, so its addresses take no password or query")
    return place


def holds_secret(place: str) -> bool:
    """Whether an address has a password, or a query such as a signature."""
    return re.search(r"://[^/@]*:(?!\d+/)[^@]*@|://.*\?", place) is not None


_Address = Annotated[str, Field(min_length=1), AfterValidator(_no_secret)]


class Mlflow(Settings):
    uri: _Address
    """The MLflow tracking server, or a folder."""
    experiment: str = Field("raycap", min_length=1)
    """The experiment that the run is logged under."""


class Wandb(Settings):
    project: str = Field(min_length=1)
    """The W&B project that the run is logged under."""
    entity: str | None = None
    """The W&B team or user. By default, that of your key."""
    url: _Address | None = None
    """A server of your own. By default, W&B's cloud."""
    offline: str | None = Field(None, min_length=1)
    """A folder to log to, for a later `wandb sync`. Nothing is then sent."""


class Tracking(Settings):
    """Where a finished run's settings and numbers are logged. No fingerprint depends on it."""

    name: str | None = Field(None, min_length=1)
    """The run's name in the tracker. By default, that of the run folder."""
    mlflow: Mlflow | None = None
    """Log to MLflow."""
    wandb: Wandb | None = None
    """Log to Weights & Biases."""


def _typed_step(given: Any, info: ValidationInfo) -> Any:
    if isinstance(given, Step):
        return given
    if not isinstance(given, dict) or "use" not in given:
        raise ValueError("a step is a mapping with `use`, such as {use: decode}")
    use = str(given["use"])
    if info.context is not None and use not in KINDS and use not in info.context:
        raise ValueError(f"there is no step kind '{use}', and the run does not describe it")
    try:
        step, name = find_kind(use)
    except InputError as error:
        raise ValueError(str(error)) from None
    return step.model_validate(given | {"use": name})


def _needs_held_out(step: Step) -> bool:
    splits = step.fit_splits() if step.fits else ()
    return bool(step.memorises() or "dev" in splits or (splits and "train" not in splits))


class Job(Settings):
    format: int = Field(JOB_FORMAT, ge=1)
    """The version of the job format."""
    data: str | None = None
    """The corpus: a folder, zip, tar file or table, on disk or at s3://. --data takes its place."""
    unlabelled: bool = False
    """Take `data` as images alone, as `raycap predict` does. All of them are the test split, in whatever
    folders they lie, and no labels are read."""
    store: str | None = Field(None, min_length=1)
    """Where the steps' results go, to share them between runs. By default, the run folder's `steps`."""
    columns: Columns = Columns()
    """The names of the corpus's columns, where they are not the usual ones."""
    holdout: Holdout = Holdout()
    """The shares of valid and test, for a corpus with no splits of its own."""
    resplit: Resplit | None = None
    """Pool train and valid, and split them anew into train, valid and dev."""
    train_on: Literal["train", "all"] = "train"
    """With `all`, the valid and dev images join the train split, for a final fit. `raycap refit` sets it."""
    device: DeviceName = "auto"
    """Where models run. `auto` takes GPUs if the cluster has any."""
    shard_size: int = Field(128, ge=1, le=65536)
    """The images in a shard, which is the unit of storing and of resuming. Images that the store has
    already keep the shards that they are in."""
    max_rejects: float = Field(MAX_REJECTS, ge=0, le=1)
    """The share of a split's images that may be unreadable before the job stops."""
    false_flags: float = Field(0.01, ge=0, le=0.5)
    """The share of ordinary images that may be flagged as unlike the training images. The limit is set on
    valid. 0 turns the flag off."""
    steps: dict[str, Annotated[Step, BeforeValidator(_typed_step)]] = Field(min_length=1, max_length=500)
    """Each step, by a name of your choice."""
    keep_rows: list[str] = Field(default_factory=list)
    """Steps whose rows are always stored. Otherwise pixels that nothing trains on go straight to the steps
    that read them, and so do scores in `raycap predict`."""
    submit: Submit = Submit()
    """The steps whose predictions are submitted. By default, the last of each kind that reads no gold
    labels."""
    metrics: list[str] = Field(default_factory=list)
    """Further metrics or profiles, for every step that yields captions. A metric may be your own
    `module:Name`. With `macro_f1` or the like, CUIs are scored label by label too."""
    metric_models: MetricModels = MetricModels()
    """The model behind each metric that needs one."""
    metric_resources: Resources = Resources()
    """The actors for metrics that need a model."""
    score_on: tuple[Literal["valid", "dev", "test"], ...] = ("valid", "dev", "test")
    """The splits that are predicted for scoring, where the corpus has them with labels."""
    subgroups: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """Columns or DICOM headers, such as [Site, Sex, Manufacturer], whose groups are scored apart. They
    divide the test split, or else dev, or else valid."""
    sweep: Sweep | None = None
    """What `raycap sweep` searches. `raycap run` ignores it."""
    swept: dict[Literal["valid", "dev"], list[str]] = Field(default_factory=dict)
    """By split, the steps whose settings a sweep chose there. A sweep writes it into its winner, whose scores
    on that split are then marked as optimistic."""
    tracking: Tracking | None = None
    """Where a finished run's settings and numbers are logged."""
    report: Report = Report()
    """What report.html holds."""

    @property
    def further_metrics(self) -> list[str]:
        """Every caption metric that is reported beside those that always are."""
        return [name for name in reported(["rouge1", *self.metrics]) if not is_always_scored(name)]

    @field_validator("metrics", "subgroups", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _one_or_more(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @model_validator(mode="after")
    def _metrics_can_run(self, info: ValidationInfo) -> Self:
        if info.context is not None:  # They have run, perhaps from a package that is not installed here.
            return self
        try:
            for name in self.metrics:
                if name not in PROFILES:
                    metric_named(name)
            require_caption_metrics(self.further_metrics, self.metric_models)
        except InputError as error:
            raise PydanticCustomError("field", "{why}", {"field": "metrics", "why": str(error)}) from None
        aim = self.sweep.maximize.partition(".")[2] if self.sweep else ""
        is_scored = is_always_scored(aim) or of_labels_in([aim]) or aim in self.further_metrics
        if find_metric(aim) and not is_scored:
            context = {"field": "sweep.maximize", "aim": aim}
            raise PydanticCustomError("field", "{aim} is not scored. Add it to the job's `metrics`.", context)
        return self

    @model_validator(mode="after")
    def _chooses_nothing_on_training_images(self) -> Self:
        if self.train_on == "train":
            return self
        choosing = [f"steps.{name}" for name, step in self.steps.items() if _needs_held_out(step)]
        choosing += ["sweep"] * bool(self.sweep) + ["score_on"] * bool({"valid", "dev"} & {*self.score_on})
        if choosing:
            why = "it needs valid or dev images, and `train_on: all` holds none out"
            raise PydanticCustomError("field", why, {"field": choosing[0]})
        return self

    @model_validator(mode="after")
    def _keeps_own_steps(self) -> Self:
        for name in set(self.keep_rows) - self.steps.keys():
            why = f"there is no step '{name}'. {suggest(name, self.steps)}"
            raise PydanticCustomError("field", "{why}", {"field": "keep_rows", "why": why})
        return self

    @field_validator("steps")
    @classmethod
    def _plain_names(cls, steps: dict[str, Step]) -> dict[str, Step]:
        for name in steps:
            if name in cls.model_fields.keys() - {
                "store",
                "tracking",
                "columns",
                "holdout",
                "report",
                "train_on",
                "keep_rows",
                "swept",
                "false_flags",
                "subgroups",
                "unlabelled",
            } or not _STEP_NAME.fullmatch(name):
                raise ValueError(
                    f"'{name}' cannot name a step. Use letters, digits, _ and -, and no field name of the job"
                )
        return steps


def validate(document: Mapping[str, Any], recorded: Collection[str] | None = None) -> Job:
    """For the job of a finished run, `recorded` lists the only steps of the user's that may be imported."""
    version = document.get("format")
    if isinstance(version, int) and version > JOB_FORMAT:
        raise InputError(f"The job has format {version}. Upgrade raycap to run it.")
    try:
        return Job.model_validate(dict(document), context=recorded)
    except ValidationError as error:
        raise InputError("\n".join(_describe(each) for each in error.errors()[:10])) from None


def _describe(error: Any) -> str:
    place = [str(key) for key in error["loc"]]
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "field":
        place.append(error["ctx"]["field"])
    elif error["type"] not in ("missing", "value_error"):
        message += f", not {error['input']!r:.60}"
    return f"{'.'.join(place) or 'job'}: {message}"
