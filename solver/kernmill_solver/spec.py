"""The job spec, and the validation of it that needs no data.

Class names are OpenAPI schema ids, and field names are JSON fields.
"""

import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    ValidationError,
    WrapValidator,
    model_validator,
)

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.limits import MAX_JOB_LIMITS, JobLimits
from kernmill_solver.kernels.definitions import KERNEL_DEFINITIONS, KernelDefinition

MAX_CLASSES = MAX_JOB_LIMITS.max_classes
MAX_LIST = 100_000
MAX_FOLDS = 20
MAX_VIEWS = 1_000
MAX_TAGS = 64
MAX_CENTERS = 20_000
SMOOTH_LOSSES = ("logistic", "squared")
LEARNED_SCALE_FAMILIES = ("laplacian", "gaussian", "stump", "linear")
# The scores of these kernels have no kink at the values of a support vector.
_SMOOTH_FAMILIES = ("gaussian", "linear", "polynomial", "precomputed")

Task = Literal["classification", "regression", "one_class"]
LossName = Literal["hinge", "logistic", "epsilon_insensitive", "squared"]
Normalize = Literal["none", "trace", "variance"]
MetricName = Literal[
    "accuracy",
    "balanced_accuracy",
    "f1",
    "precision",
    "recall",
    "roc_auc",
    "average_precision",
    "log_loss",
    "rmse",
    "mae",
    "mape",
    "r2",
]
ThresholdMetricName = Literal["accuracy", "balanced_accuracy", "f1"]
THRESHOLD_METRICS = get_args(ThresholdMetricName)

PARAMETER_DEFAULTS: dict[str, Any] = {"gamma": "scale", "degree": 3, "coef0": 1.0, "power": 0.5}


def as_list(value: Any) -> list[Any]:
    """Return `value` if it is a list, and otherwise `[value]`."""
    return value if isinstance(value, list) else [value]


def _build_union_validator(description: str) -> WrapValidator:
    """Replace pydantic's error for each member of a union with "must be `description`"."""

    def validate_union(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {description}") from None

    return WrapValidator(validate_union)


# Postgres cannot store NUL in text.
_NO_NUL_PATTERN = r"^[^\x00]*$"
Text = Annotated[str, Field(strict=True, max_length=1000, pattern=_NO_NUL_PATTERN)]
Name = Annotated[str, Field(strict=True, min_length=1, max_length=200, pattern=_NO_NUL_PATTERN)]
Positive = Annotated[float, Field(strict=True, ge=1e-100, le=1e100, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(strict=True, ge=0, le=1e100, allow_inf_nan=False)]
Norm = Annotated[float, Field(strict=True, ge=1, le=1e6, allow_inf_nan=False)]
Finite = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Probability = Annotated[float, Field(strict=True, gt=0, lt=1)]
Rate = Annotated[float, Field(strict=True, gt=0, le=1)]
Degree = Annotated[int, Field(strict=True, ge=1, le=32)]
Gamma = Positive | Literal["scale"]
_NON_EMPTY = Field(min_length=1, max_length=MAX_LIST, fail_fast=True)
_OR_LIST = f"or a list of 1 to {MAX_LIST:,} of them"
Columns = Annotated[list[Text], _NON_EMPTY]


class _StrictModel(BaseModel):
    """An immutable model that rejects unknown fields."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class KernelSpec(_StrictModel):
    """One kernel, or a bank with one kernel for each combination of list-valued parameters.

    Attributes
    ----------
    type : str
        The kernel function. `rbf` is an alias of `gaussian`.
    columns : str or list of str
        `all`, `each` for one kernel per column, the name of a view, or column names.
    gamma, degree, coef0, power : scalar or list, optional
        The kernel's parameters. Each is allowed only if `type` has it.
    scales : "learned" or dict, optional
        A factor for each column's term in the kernel's distance or inner product. A column that
        a map omits has scale 1, and scale 0 removes a column.
    weight : float, optional
        A fixed factor for the kernel, which multiple kernel learning then does not change.
    dataset : str, optional
        The id of the Gram matrix of a `precomputed` kernel.
    """

    type: Literal[*KERNEL_DEFINITIONS, "rbf"]  # type: ignore[valid-type]
    columns: Annotated[
        Name | Columns,
        _build_union_validator('"all", "each", the name of a view, or a list of column names'),
    ] = "all"
    gamma: Annotated[
        Gamma | Annotated[list[Gamma], _NON_EMPTY] | None,
        _build_union_validator(f'a positive number or "scale", {_OR_LIST}'),
    ] = None
    degree: Annotated[
        Degree | Annotated[list[Degree], _NON_EMPTY] | None,
        _build_union_validator(f"an integer from 1 to 32, {_OR_LIST}"),
    ] = None
    coef0: Annotated[
        NonNegative | Annotated[list[NonNegative], _NON_EMPTY] | None,
        _build_union_validator(f"a non-negative number, {_OR_LIST}"),
    ] = None
    power: Annotated[
        Positive | Annotated[list[Positive], _NON_EMPTY] | None,
        _build_union_validator(f"a positive number, {_OR_LIST}"),
    ] = None
    scales: Annotated[
        Literal["learned"] | Annotated[dict[Text, NonNegative], Field(max_length=MAX_LIST)] | None,
        _build_union_validator('"learned", or a map from column names to non-negative numbers'),
    ] = None
    weight: Positive | None = None
    dataset: Name | None = Field(
        default=None,
        description="For `precomputed`: the Gram matrix. By default, the job's dataset.",
    )

    @property
    def family(self) -> str:
        """The canonical name of `type`."""
        return "gaussian" if self.type == "rbf" else self.type

    @property
    def formula(self) -> KernelDefinition:
        return KERNEL_DEFINITIONS[self.family]

    @property
    def parameters(self) -> dict[str, Any]:
        """The parameters of this kernel type by name, with defaults applied."""
        provided = self.__dict__
        return {
            name: PARAMETER_DEFAULTS[name] if provided[name] is None else provided[name]
            for name in self.formula.parameters
        }

    @property
    def variant_count(self) -> int:
        """The number of kernels that this spec expands to on one set of columns."""
        count = 1
        for value in (self.gamma, self.degree, self.coef0, self.power):
            if type(value) is list:
                count *= len(value)
        return count

    def to_resolved_json(self) -> dict[str, Any]:
        """Return the kernel's JSON, with the canonical type and with defaults applied."""
        resolved = {"type": self.family, "columns": self.columns, **self.parameters}
        if self.scales is not None:
            resolved["scales"] = self.scales
        if self.weight is not None:
            resolved["weight"] = self.weight
        if self.type == "precomputed":
            resolved["dataset"] = self.dataset
        return resolved

    def with_defaults(self) -> "KernelSpec":
        """Return the kernel with defaults applied: `self` if none is missing, to avoid a copy."""
        resolved = self.to_resolved_json()
        is_resolved = resolved.items() <= self.__dict__.items()
        return self if is_resolved else self.model_copy(update=resolved)

    @model_validator(mode="after")
    def _check_parameters(self) -> Self:
        for name in PARAMETER_DEFAULTS:
            if getattr(self, name) is not None and name not in self.formula.parameters:
                raise ValueError(f"the {self.type} kernel has no `{name}`; remove it")
        if self.type != "precomputed" and self.dataset is not None:
            raise ValueError("only a precomputed kernel has a `dataset`; use `views` to join one")
        if self.type == "precomputed" and self.columns != "all":
            raise ValueError("a precomputed kernel has no `columns`; remove it")
        if self.type == "precomputed" and self.scales is not None:
            raise ValueError("a precomputed kernel has no `scales`; remove it")
        if self.scales == "learned":
            self._check_learned_scales()
        return self

    def _check_learned_scales(self) -> None:
        if self.family not in LEARNED_SCALE_FAMILIES:
            raise ValueError(
                f"`scales` cannot be learned for the {self.type} kernel; provide a map, or use "
                f"one of {', '.join(LEARNED_SCALE_FAMILIES)}"
            )
        if self.columns == "each" or isinstance(self.gamma, list):
            raise ValueError(
                '`scales` can be learned only for one kernel, with no "each" and no list of `gamma`'
            )


class SearchSpec(_StrictModel):
    """The hyperparameter search.

    Attributes
    ----------
    C, gamma, p : list of float, optional
        The grids to cross-validate. An omitted grid is derived from the data.
    folds : int
        The number of cross-validation folds.
    metric : str, optional
        The metric that ranks the candidates. By default, it depends on the target.
    """

    C: Annotated[list[Positive], _NON_EMPTY] | None = None
    gamma: Annotated[list[Positive], _NON_EMPTY] | None = None
    p: Annotated[list[Norm], _NON_EMPTY] | None = None
    folds: int = Field(default=5, strict=True, ge=2, le=MAX_FOLDS)
    metric: MetricName | None = None

    @property
    def has_grid(self) -> bool:
        return bool(self.C or self.gamma)

    @property
    def size(self) -> int:
        """The number of combinations in the provided grids."""
        return math.prod(len(grid) for grid in (self.C, self.gamma, self.p) if grid)


class HeldOut(_StrictModel):
    """Evaluation on a holdout instead of by cross-validation.

    Attributes
    ----------
    dataset : str
        The id of the holdout.
    """

    dataset: Name


class View(_StrictModel):
    """A named group of columns.

    Attributes
    ----------
    dataset : str, optional
        The id of a dataset to join on the spec's `id` column. By default, the job's dataset.
    columns : list of str, optional
        The view's columns. By default, all those of `dataset`.
    """

    dataset: Name | None = None
    columns: Columns | None = None

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.dataset is None and self.columns is None:
            raise ValueError("a view needs `columns`, a `dataset`, or both")
        return self


def _expand_view_shorthand(value: Any) -> Any:
    """Parse a list as a view's `columns`, and a string as its `dataset`."""
    if isinstance(value, list):
        return {"columns": value}
    return {"dataset": value} if isinstance(value, str) else value


class PromoteSpec(_StrictModel):
    """The promotion gate: move an alias to the new model if it passes on a holdout.

    Attributes
    ----------
    alias : str
        The alias to move or create.
    dataset : str
        The id of the holdout.
    metric : str, optional
        The metric to compare. By default, the search's.
    margin : float
        The new model must be shown to be less than `margin` worse than the alias's model.
    min_value : float, optional
        The minimum of `metric`, or the maximum of an error metric.
    """

    alias: Name
    dataset: Name
    metric: MetricName | None = None
    margin: NonNegative = 0.0
    min_value: Finite | None = Field(
        default=None,
        description="The worst acceptable value of the metric, even for a first model. By "
        "default, the model must be shown to beat a constant prediction.",
    )


class MetricThreshold(_StrictModel):
    """The decision threshold that maximizes `metric`."""

    metric: ThresholdMetricName


class PrecisionThreshold(_StrictModel):
    """The decision threshold with the most recall at a precision of at least `min_precision`."""

    metric: ClassVar[str] = "precision"
    min_precision: Rate

    @property
    def minimum(self) -> float:
        return self.min_precision


class RecallThreshold(_StrictModel):
    """The highest decision threshold with a recall of at least `min_recall`."""

    metric: ClassVar[str] = "recall"
    min_recall: Rate

    @property
    def minimum(self) -> float:
        return self.min_recall


class ErrorCosts(_StrictModel):
    """The cost of one error of each kind, in any common unit."""

    false_positive: Positive
    false_negative: Positive


class CostThreshold(_StrictModel):
    """The decision threshold that minimizes the expected total of `costs`."""

    costs: ErrorCosts


BoundedThreshold = PrecisionThreshold | RecallThreshold
DecisionThreshold = Probability | MetricThreshold | BoundedThreshold | CostThreshold
ViewSpec = Annotated[View, BeforeValidator(_expand_view_shorthand, View | list[str] | str)]


class JobSpec(_StrictModel):
    """A training job. Every field other than `dataset` and `target` has a default.

    Attributes
    ----------
    dataset, target, task
        The training data, and what to predict.
    weight, group, time, id, ignore, views, scale
        The roles of the other columns, and their preprocessing.
    kernels, normalize, p, rho
        The kernels, and how multiple kernel learning weights them.
    C, epsilon, nu, class_weight
        The SVM's loss and regularization.
    solver, tolerance, time_limit, seed
        The optimization settings.
    search, probability, evaluate, compare, importance
        Model selection, calibration and evaluation.
    positive_class, decision_threshold, intervals
        How scores become decisions.
    promote, tags
        The promotion gate, and metadata to store with the model.
    """

    dataset: Name
    target: Text | None = Field(
        default=None, description="Column to predict; `label` in LIBSVM files."
    )
    task: Task | None = Field(default=None, description="By default, inferred from the target.")
    kernels: Annotated[list[KernelSpec], _NON_EMPTY] | None = Field(
        default=None,
        description="One is a plain SVM; more are weighted by MKL. By default, searched.",
    )
    loss: LossName | None = Field(
        default=None,
        description="By default, selected; with `kernels`, `hinge` or `epsilon_insensitive`.",
    )
    C: Positive | None = Field(default=None, description="Cost of errors. By default, searched.")
    epsilon: NonNegative | None = Field(
        default=None, description="0.1 × the target's standard deviation."
    )
    nu: Rate | None = Field(
        default=None, description="For `one_class`: the fraction of outliers, 0.1 by default."
    )
    p: Norm = Field(default=1.33, description="Norm on the kernel weights.")
    rho: Positive | None = Field(
        default=None, description="Penalty on the weights; null fixes their norm."
    )
    normalize: Normalize | None = Field(
        default=None, description="`none` for one kernel or fixed weights, else `variance`."
    )
    scale: Literal["auto", "none", "standard", "minmax", "quantile", "robust"] = "auto"
    target_transform: Literal["auto", "none", "log"] | None = Field(
        default=None,
        description="For regression. By default `auto`; with `kernels`, `C` or `search.C`, `none`.",
    )
    target_offset: NonNegative | None = Field(
        default=None, description="With `target_transform: log`, the model fits log(target + this)."
    )
    centers: Annotated[
        Literal["all"] | Annotated[int, Field(strict=True, ge=1, le=MAX_CENTERS)] | None,
        _build_union_validator(f'"all", or an integer from 1 to {MAX_CENTERS:,}'),
    ] = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    solver: Literal["auto", "smo"] = "auto"
    tolerance: float = Field(
        default=1e-4, strict=True, ge=1e-12, lt=1, description="Relative duality gap."
    )
    search: SearchSpec = SearchSpec()
    evaluate: Annotated[
        Literal["cv", "none"] | HeldOut, _build_union_validator('"cv", "none" or {"dataset": ID}')
    ] = "cv"
    compare: list[Literal["adaboost"]] = Field(
        default=[], max_length=1, description="Other learners to score on the same rows."
    )
    importance: bool | None = Field(
        default=None,
        strict=True,
        description="Measure permutation importance on the held-out rows. By default, only where "
        "the model is not additive and it costs little.",
    )
    probability: bool = Field(
        default=True, strict=True, description="Calibrate, for classification."
    )
    class_weight: Annotated[
        Literal["balanced"] | Annotated[dict[Text, Positive], Field(max_length=MAX_CLASSES)] | None,
        _build_union_validator('"balanced", or a map from labels to positive numbers'),
    ] = None
    positive_class: Annotated[
        StrictBool | StrictInt | Finite | Annotated[str, Field(strict=True)] | None,
        _build_union_validator("one of the target's labels"),
    ] = Field(
        default=None,
        description="The class that precision, recall, F1 and thresholds refer to. By default 1, "
        "true or yes where the labels are such a pair, and otherwise the rarer class.",
    )
    decision_threshold: Annotated[
        DecisionThreshold | None,
        _build_union_validator(
            'a probability between 0 and 1, {"metric": "f1", "balanced_accuracy" or "accuracy"}, '
            '{"min_precision": P}, {"min_recall": R} or '
            '{"costs": {"false_positive": A, "false_negative": B}}'
        ),
    ] = Field(
        default=None,
        description="The probability above which the positive class is predicted, or a rule that "
        "selects it on held-out rows. By default, tuned when a class is rare.",
    )
    intervals: bool | None = Field(
        default=None,
        strict=True,
        description="For regression: calibrate prediction intervals. By default true, unless the "
        "job is a single fit.",
    )
    time: Annotated[
        Text | Literal[False] | None, _build_union_validator("a column name, or false")
    ] = Field(
        default=None,
        description="Column of dates or numbers. Splits train on earlier rows and validate on "
        "later ones; false shuffles. By default, the date column that the rows are sorted by.",
    )
    weight: Text | None = Field(default=None, description="Column of row weights.")
    group: Text | None = Field(
        default=None, description="Column whose equal values are never split across folds."
    )
    id: Text | None = Field(default=None, description="Column that identifies each row.")
    ignore: list[Text] = Field(default=[], max_length=MAX_LIST, fail_fast=True)
    views: dict[Name, ViewSpec] = Field(default={}, max_length=MAX_VIEWS)
    time_limit: Annotated[float, Field(strict=True, gt=0, le=1e8)] | None = Field(
        default=None, description="Seconds. At the limit, the best model so far is returned."
    )
    seed: int = Field(default=0, strict=True, ge=0, lt=2**32)
    promote: PromoteSpec | None = None
    tags: dict[Name, Text] = Field(
        default={}, max_length=MAX_TAGS, description="Stored with the model."
    )

    @property
    def has_explicit_model(self) -> bool:
        """Whether `kernels` and `scale` are set, so that no threshold or time order is inferred."""
        return bool(self.kernels) and self.scale != "auto"

    @property
    def requires_non_negative(self) -> bool:
        """Whether a kernel takes only non-negative values."""
        return any(kernel.formula.requires_non_negative for kernel in self.kernels or [])

    @property
    def uses_target_encoding(self) -> bool:
        """Whether categories of many levels are encoded by their mean targets."""
        return (
            self.scale == "robust" and self.task != "one_class" and not self.requires_non_negative
        )

    @property
    def rounds_training_rows(self) -> bool:
        """Whether the model holds rounded values, so that predictions cannot reveal exact ones."""
        is_smooth = all(kernel.family in _SMOOTH_FAMILIES for kernel in self.kernels or [])
        return self.scale == "robust" or (self.scale == "auto" and not is_smooth)

    def list_training_dataset_ids(self) -> list[str]:
        """Return the distinct ids of the training data, its joined views and its Gram matrices."""
        view_ids = [view.dataset for view in self.views.values()]
        gram_ids = [kernel.dataset for kernel in self.kernels or []]
        return list(dict.fromkeys(filter(None, [self.dataset, *view_ids, *gram_ids])))

    def list_dataset_ids(self) -> list[str]:
        """Return the distinct ids of the training datasets, followed by those of the holdouts."""
        holdout_ids = [
            section.dataset
            for section in (self.evaluate, self.promote)
            if isinstance(section, HeldOut | PromoteSpec)
        ]
        return list(dict.fromkeys(self.list_training_dataset_ids() + holdout_ids))

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.solver == "smo" and 1 in (self.search.p or [self.p]):
            raise InputError('"smo" needs p > 1; use "auto" at p = 1', field="solver")
        if self.C is not None and self.search.C is not None:
            raise InputError("set `C` or `search.C`, not both", field="search.C")
        if self.search.gamma and self.kernels and not any(map(has_free_gamma, self.kernels)):
            message = "no kernel has a gamma to search; omit `gamma` from a kernel that has one"
            raise InputError(message, field="search.gamma")
        if self.target_offset is not None and self.target_transform != "log":
            raise InputError('it needs `target_transform` to be "log"', field="target_offset")
        if self.decision_threshold is not None and not self.probability:
            raise InputError("it needs `probability` to be true", field="decision_threshold")
        if self.compare and self.evaluate == "none":
            raise InputError('a comparison needs `evaluate` other than "none"', field="compare")
        if self.importance and self.evaluate == "none":
            raise InputError(
                'permutation importance needs `evaluate` other than "none"', field="importance"
            )
        for name, view in self.views.items():
            if name in ("all", "each"):
                raise InputError(f'"{name}" is reserved; rename the view', field=f"views.{name}")
            if view.dataset is not None and self.id is None:
                raise InputError(f'name the column that joins the view "{name}"', field="id")
        for index, kernel in enumerate(self.kernels or []):
            self._check_kernel(kernel, f"kernels[{index}]")
        if self.kernels:
            self._check_kernel_weights(self.kernels)
        return self

    def _check_kernel_weights(self, kernels: list[KernelSpec]) -> None:
        is_weighted = [kernel.weight is not None for kernel in kernels]
        if not any(is_weighted):
            return
        if not all(is_weighted):
            message = "set `weight` on every kernel to fix the weights, or on none to learn them"
            raise InputError(message, field=f"kernels[{is_weighted.index(False)}].weight")
        if self.rho is not None or self.search.p:
            message = "it applies to learned weights, and each kernel has a `weight`; remove it"
            raise InputError(message, field="search.p" if self.rho is None else "rho")

    def _check_kernel(self, kernel: KernelSpec, field: str) -> None:
        columns = kernel.columns
        if (
            isinstance(columns, str)
            and columns not in ("all", "each")
            and columns not in self.views
        ):
            message = f'there is no view "{columns}"; for one column, write ["{columns}"]'
            raise InputError(message, field=f"{field}.columns")
        if self.normalize == "trace" and kernel.type in ("stump", "perceptron"):
            message = f'the {kernel.type} kernel has zero trace; use "variance"'
            raise InputError(message, field="normalize")


def has_free_gamma(kernel: KernelSpec) -> bool:
    """Return whether `search.gamma` applies to this kernel."""
    return kernel.parameters.get("gamma") == "scale"


def has_fixed_weights(kernels: list[KernelSpec]) -> bool:
    """Return whether `kernels` have weights. Either all of a valid spec's do, or none."""
    return kernels[0].weight is not None


def select_normalization(spec: JobSpec, kernels: list[KernelSpec], n_kernels: int) -> Normalize:
    """Return `spec.normalize`, or its default for `kernels`, which expand to `n_kernels`."""
    return spec.normalize or (
        "none" if n_kernels == 1 or has_fixed_weights(kernels) else "variance"
    )


def check_size(spec: JobSpec, limits: JobLimits, n_kernels: int) -> None:
    """Raise `InputError` if the search grid or the number of kernels exceeds `limits`.

    `n_kernels` is a lower bound until the data shows how many columns `each` expands to.
    """
    for field, size, limit, template in (
        ("search", spec.search.size, limits.max_grid_size, "the grid has {:,} settings"),
        ("kernels", n_kernels, limits.max_kernels, "these are at least {:,} kernels"),
    ):
        if size > limit:
            message = f"{field}: {template.format(size)}, and the limit is {limit:,}."
            raise InputError(message, "invalid_spec", field)


def parse_spec(document: Any) -> JobSpec:
    """Validate a decoded JSON document as a job spec.

    Parameters
    ----------
    document : dict

    Returns
    -------
    JobSpec

    Raises
    ------
    InputError
        With the code `invalid_spec`. It names the first invalid field, and never echoes a value.
    """
    try:
        return JobSpec.model_validate(document)
    except ValidationError as error:
        first_error = error.errors(include_input=False, include_url=False)[0]
    cause = first_error.get("ctx", {}).get("error")
    path = (f"[{key}]" if isinstance(key, int) else f".{key[:60]}" for key in first_error["loc"])
    field = getattr(cause, "field", None) or "".join(path).lstrip(".") or None
    message = str(cause or first_error["msg"])
    if first_error["type"] == "extra_forbidden":
        message = "there is no such field; check its spelling"
    raise InputError(f"{field or 'spec'}: {message}", "invalid_spec", field)
