"""The typed form of a job file."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, field_validator, model_validator
from pydantic_core import PydanticCustomError

from raycap.corpus.splits import Holdout, Resplit
from raycap.corpus.tables.columns import Columns
from raycap.engine.resources import DeviceName, Resources
from raycap.errors import InputError, suggest
from raycap.job.rejects import MAX_REJECTS
from raycap.metrics.catalogue import NAMES, PROFILES, MetricModels, reported, require_caption_metrics
from raycap.metrics.scoring import METRICS, task_scored_by
from raycap.settings import Settings
from raycap.steps.core.contract import Step
from raycap.steps.kinds import KINDS

JOB_FORMAT = 1
MAX_CONFIGURATIONS = 1_000_000
_STEP_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_Bound = Annotated[int, Field(ge=-(2**53), le=2**53)]


class Dimension(Settings):
    """The values that a sweep tries for one setting. A plain list means `choice`."""

    choice: list[Any] | None = Field(None, min_length=1)
    uniform: tuple[float, float] | None = None
    log_uniform: tuple[float, float] | None = None
    integer: tuple[_Bound, _Bound] | None = None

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
    reduction: int = Field(3, ge=2)


class Sweep(Settings):
    space: dict[str, _Values] = Field(min_length=1)
    maximize: str
    search: Literal["auto", "grid", "random", "optuna"] = "auto"
    trials: int = Field(20, ge=1, le=MAX_CONFIGURATIONS)
    seed: int = Field(0, ge=0, lt=2**32)
    asha: Asha | None = None
    at_once: int | None = Field(None, ge=1)


class Submit(Settings):
    """The steps whose predictions are submitted. By default, the last of each kind that reads no gold."""

    concepts: str | None = None
    captions: str | None = None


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
    experiment: str = Field("raycap", min_length=1)


class Wandb(Settings):
    project: str = Field(min_length=1)
    entity: str | None = None
    url: _Address | None = None
    """A server of your own. By default, W&B's cloud."""
    offline: str | None = Field(None, min_length=1)
    """A folder to log to, for a later `wandb sync`. Nothing is then sent."""


class Tracking(Settings):
    """Where a finished run's settings and numbers are logged. No fingerprint depends on it."""

    name: str | None = Field(None, min_length=1)
    """By default, the run folder's."""
    mlflow: Mlflow | None = None
    wandb: Wandb | None = None


def _typed_step(given: Any) -> Any:
    if not isinstance(given, dict) or "use" not in given:
        raise ValueError("a step is a mapping with `use`, such as {use: decode}")
    if not isinstance(given["use"], str) or given["use"] not in KINDS:
        raise ValueError(f"there is no step kind '{given['use']}'. {suggest(given['use'], KINDS)}")
    return KINDS[given["use"]].model_validate(given)


class Job(Settings):
    format: int = Field(JOB_FORMAT, ge=1)
    data: str | None = None
    store: str | None = Field(None, min_length=1)
    """Where the steps' results go, to share them between runs. By default, the run folder's `steps`."""
    columns: Columns = Columns()
    """The names of the corpus's columns, where they are not the usual ones."""
    holdout: Holdout = Holdout()
    """The shares of valid and test, for a corpus with no splits of its own."""
    resplit: Resplit | None = None
    device: DeviceName = "auto"
    shard_size: int = Field(128, ge=1, le=65536)
    max_rejects: float = Field(MAX_REJECTS, ge=0, le=1)
    steps: dict[str, Annotated[Step, BeforeValidator(_typed_step)]] = Field(min_length=1, max_length=500)
    submit: Submit = Submit()
    metrics: list[str] = Field(default_factory=list)
    """Further metrics or profiles, for every step that yields captions."""
    metric_models: MetricModels = MetricModels()
    metric_resources: Resources = Resources()
    score_on: tuple[Literal["valid", "dev", "test"], ...] = ("valid", "dev", "test")
    sweep: Sweep | None = None
    tracking: Tracking | None = None

    @property
    def further_metrics(self) -> list[str]:
        """Every caption metric that is reported beside those that always are."""
        return [name for name in reported(["rouge1", *self.metrics]) if name not in METRICS]

    @field_validator("metrics", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _one_or_more(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @model_validator(mode="after")
    def _metrics_can_run(self) -> Self:
        try:
            for name in self.metrics:
                if name not in PROFILES:
                    task_scored_by(name)
            require_caption_metrics(self.further_metrics, self.metric_models)
        except InputError as error:
            raise PydanticCustomError("field", "{why}", {"field": "metrics", "why": str(error)}) from None
        aim = self.sweep.maximize.rpartition(".")[2] if self.sweep else None
        if aim in NAMES and aim not in (*METRICS, *self.further_metrics):
            context = {"field": "sweep.maximize", "aim": aim}
            raise PydanticCustomError("field", "{aim} is not scored. Add it to the job's `metrics`.", context)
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
            } or not _STEP_NAME.fullmatch(name):
                raise ValueError(
                    f"'{name}' cannot name a step. Use letters, digits, _ and -, and no field name of the job"
                )
        return steps


def validate(document: Mapping[str, Any]) -> Job:
    version = document.get("format")
    if isinstance(version, int) and version > JOB_FORMAT:
        raise InputError(f"The job has format {version}. Upgrade raycap to run it.")
    try:
        return Job.model_validate(dict(document))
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
