"""scikit-learn estimators that run a job in this process. Parameters are the job spec's fields."""

import warnings
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, OutlierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    assert_all_finite,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from kernmill.explaining import ExplanationMixin
from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.evaluation.monitoring import compare_with_training_rows
from kernmill_solver.explain.explainer import Explainer
from kernmill_solver.model.decision import EncodedPrediction
from kernmill_solver.pipeline.train import train_resolved_job
from kernmill_solver.readers import read_array, read_dataframe
from kernmill_solver.spec import JobSpec, Task, as_list, parse_spec
from kernmill_solver.tables import Schema, Table
from kernmill_solver.tables.names import make_positional_names
from kernmill_solver.tables.schema import ColumnType
from kernmill_solver.training_data.resolved_job import resolve_job

_DATASET_ID = "memory"
_SPEC_FIELDS = frozenset(JobSpec.model_fields)


def _to_json_value(value: Any) -> Any:
    """Convert arrays and tuples in `value` to lists, and dict keys to strings."""
    if isinstance(value, dict):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [_to_json_value(item) for item in value]
    return value


class _KernelEstimator(ExplanationMixin, BaseEstimator):
    """Builds a job spec from the parameters, and trains it on an in-memory table."""

    _task: ClassVar[Task]
    kernels: Any

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = any(
            kernel == "precomputed"
            or (isinstance(kernel, dict) and kernel.get("type") == "precomputed")
            for kernel in as_list(self.kernels)
        )
        tags.input_tags.allow_nan = not tags.input_tags.pairwise
        return tags

    def _store_parameters(self, parameters: dict[str, Any]) -> None:
        del parameters["self"]
        for name, value in parameters.items():
            setattr(self, name, value)

    def _build_spec(self, role_names: list[str]) -> JobSpec:
        """`role_names` are those of `target`, `weight` and `group` that have a column."""
        fields = {
            name: _to_json_value(value)
            for name, value in vars(self).items()
            if name in _SPEC_FIELDS and value is not None
        }
        if "kernels" in fields:
            fields["kernels"] = [
                {"type": kernel} if isinstance(kernel, str) else kernel
                for kernel in as_list(fields["kernels"])
            ]
        fields |= {role: role for role in role_names}
        spec = parse_spec(fields | {"dataset": _DATASET_ID, "task": self._task})
        if spec.list_dataset_ids() != [_DATASET_ID]:
            raise ValueError("An estimator has no stored datasets: put every column in X.")
        return spec

    def _validate_input(self, X: Any, schema: Schema | None) -> Table:
        """Convert `X` to a table. `schema` is the fitted model's, or None during `fit`."""
        reset = schema is None
        if hasattr(X, "columns") and all(isinstance(name, str) for name in X.columns):
            validate_data(self, X, reset=reset, skip_check_array=True)
            return read_dataframe(X, schema, detect_ids=False)
        if reset and type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind == "f" and X.size:
            # scikit-learn's validation takes as long as a small fit.
            self.n_features_in_ = X.shape[1]
            self.__dict__.pop("feature_names_in_", None)
        else:
            options = {"accept_sparse": "csr", "dtype": np.float64, "ensure_all_finite": False}
            X = validate_data(self, X, reset=reset, **options)
        # An explicit all-numeric schema prevents a column from being inferred to be an id.
        return read_array(X, schema or Schema(make_positional_names(X.shape[1]), has_header=False))

    def _fit_table(self, table: Table, target: Table | None, weight: Any, groups: Any) -> Self:
        role_tables = [] if target is None else [target]
        if weight is not None:
            weights = column_or_1d(weight, dtype=np.float64)
            role_tables.append(_build_column_table("weight", weights))
        if groups is not None:
            _, group_codes = np.unique(column_or_1d(groups), return_inverse=True)
            role_tables.append(_build_column_table("group", group_codes))
        for role_table in role_tables:
            if role_table.n_rows != table.n_rows:
                raise ValueError(
                    f"X has {table.n_rows} rows, but y, weight or groups has {role_table.n_rows}."
                )
        if role_tables:
            role_columns = Table.concatenate_columns(role_tables)
        else:
            role_columns = Table(Schema([]), np.empty((table.n_rows, 0)))
        spec = self._build_spec(role_columns.names)
        context = ExecutionContext.create_root(None, spec.time_limit)
        job = resolve_job(spec, lambda _: table, role_columns)
        self.model_ = train_resolved_job(job, context, check_leakage=False)
        self._explainer = Explainer(self.model_)
        metadata = self.model_.metadata
        self.objective_ = metadata.solution.objective
        self.duality_gap_ = metadata.solution.duality_gap
        self.converged_ = metadata.solution.converged
        self.n_support_ = self.model_.predictor.machine.n_support
        self.kernel_weights_ = self.model_.catalog.arrays["weight"]
        self.metrics_, self.leaderboard_ = metadata.metrics, metadata.leaderboard
        self.warnings_ = metadata.warnings
        if not self.converged_:
            message = f"The fit stopped at a duality gap of {self.duality_gap_:.2g}."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return self

    @property
    def spec_(self) -> dict[str, Any]:
        """The job spec, with every default and searched value filled in."""
        return self.model_.describe()["spec"]

    @property
    def feature_importances_(self) -> np.ndarray:
        """`importances()` for each column of X, for scikit-learn's feature selectors."""
        if not self._get_explainer().get_capabilities()["importance"]:
            raise AttributeError(
                'This model has no importances: fit it with evaluate="cv" and importance=True.'
            )
        by_column = {item["column"]: item["importance"] for item in self.importances()["items"]}
        inputs = self.model_.schema.inputs
        groups = [inputs.vectors.get(name, [name]) for name in inputs.nested_names]
        if len(groups) != self.n_features_in_:  # X has a separate column for each element.
            groups = [[name] for name in inputs.names]
        return np.array([sum(by_column.get(name, 0.0) for name in group) for group in groups])

    def measure_drift(self, X: Any) -> list[dict[str, Any]]:
        """Measure how far each feature of `X` is from its distribution in training.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)

        Returns
        -------
        list of dict
            Each feature's `column` and `distance`, from 0 to 1, largest first.
        """
        check_is_fitted(self)
        drift, messages = compare_with_training_rows(self.model_, self._read_input(X))
        for message in messages:
            warnings.warn(message, stacklevel=2)
        return drift

    def _get_explainer(self) -> Explainer:
        check_is_fitted(self)
        return self._explainer

    def _read_input(self, data: Any, **options: Any) -> Table:
        if options:
            raise TypeError(f"An estimator reads no files, so it takes no {min(options)!r}.")
        return self._validate_input(data, self.model_.schema)

    def _predict_encoded(self, X: Any) -> EncodedPrediction:
        check_is_fitted(self)
        table = self._validate_input(X, self.model_.schema)
        prediction, messages = self.model_.predict_encoded(table)
        for message in messages:
            warnings.warn(message, stacklevel=3)
        return prediction

    def _validate_targets(self, y: Any) -> np.ndarray:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        if not (type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "biufU"):
            y = column_or_1d(y, warn=True)
        if y.dtype.kind == "O" or (y.dtype.kind == "f" and not np.isfinite(y).all()):
            assert_all_finite(y, input_name="y")
        return y


def _build_column_table(
    name: str, values: np.ndarray, column_type: str = "number", levels: Any = None
) -> Table:
    schema = Schema([name], {name: ColumnType(column_type)})
    return Table(schema, values.astype(np.float64)[:, None], {name: levels} if levels else {})


class KernelClassifier(ClassifierMixin, _KernelEstimator):
    """An SVM or kernel logistic regression, with one kernel or many. Multiclass is one-vs-one.

    Parameters
    ----------
    kernels : str, dict, list or None, default=None
        Kernel specs as in docs/job-spec.md, one such spec, or the name of a kernel type. Several
        kernels are weighted by multiple kernel learning, unless each has a `weight`. None searches
        for the kernels and learns their column `scales`. With "precomputed", X is the Gram matrix.
    loss : {"hinge", "logistic"} or None, default=None
        None selects it by validation, and is "hinge" if `kernels` is set.
    C : float or None, default=None
        The penalty on errors, as in LIBSVM. None searches for it.
    p : float, default=1.33
        The norm on the kernel weights, at least 1. Values near 1 give sparse weights.
    rho : float or None, default=None
        The coefficient of the penalty (rho / 2)·‖d‖ₚ² on the kernel weights d. None fixes ‖d‖ₚ = 1.
    normalize : {"none", "trace", "variance"} or None, default=None
        What each kernel is divided by. None means "variance" if weights are learned, else "none".
    scale : {"auto", "none", "standard", "minmax", "quantile", "robust"}, default="auto"
        How features are scaled and encoded.
    centers : int, "all" or None, default=None
        The number of Nyström centers, which implies the logistic loss. "all" is the exact fit.
        None selects by the number of rows, and is "all" if `kernels` is set.
    device : {"auto", "cpu", "cuda"}, default="auto"
        There is no GPU backend, so "auto" is "cpu", and "cuda" is an error.
    solver : {"auto", "smo"}, default="auto"
        "smo" is SMO-MKL as published, which requires p > 1. "auto" selects the fastest method.
    tolerance : float, default=1e-4
        The relative duality gap at which to stop.
    search : dict or None, default=None
        Lists of `C`, `gamma` and `p` to search, and the search's `folds` and `metric`. None uses
        automatic grids and 5 folds.
    evaluate : {"none", "cv"}, default="none"
        "cv" cross-validates the whole procedure, including any search, and sets `metrics_`.
    importance : bool or None, default=None
        Whether the evaluation measures permutation importance. None measures it if the model is
        not additive and the cost is small.
    compare : list of str or None, default=None
        ["adaboost"] also evaluates AdaBoost on stumps.
    probability : bool, default=True
        Whether to calibrate probabilities on held-out scores, which `predict_proba` requires.
    class_weight : "balanced", dict or None, default=None
        A multiplier of C for each label. "balanced" gives every class the same total weight.
    positive_class : label or None, default=None
        The one of two classes that precision, recall and the threshold refer to. None is 1, True
        or "yes" where the labels are such a pair, and otherwise the rarer class.
    decision_threshold : float, dict or None, default=None
        The probability above which `positive_class` is predicted, or a rule such as
        {"min_recall": 0.8}: see docs/decisions.md. None tunes it if a class is rare.
    views : dict of str to list of str, or None, default=None
        Named groups of columns, which a kernel's `columns` can refer to.
    time : str, False or None, default=None
        The column of X by which splits train on earlier rows and validate on later ones. None
        selects a date column that the rows are sorted by, and False shuffles.
    ignore : list of str or None, default=None
        The columns to leave out. The columns of an array are named "1", "2" and so on.
    time_limit : float or None, default=None
        The seconds after which `fit` returns the best model so far.
    seed : int, default=0
        The random seed of folds and samples.
    tags : dict of str to str, or None, default=None
        Labels to store with the model.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels.
    threshold_ : float or None
        The probability of the second of two classes above which it is predicted.
    positive_class_ : label or None
        The one of two classes that `metrics_` and `decision_threshold_` refer to.
    decision_threshold_ : float or None
        The probability of `positive_class_` above which it is predicted.
    model_ : Model
        The trained model. `model_.save(file)` writes a model file.
    spec_ : dict
        The job spec, with every default and searched value filled in.
    objective_ : float
        The objective value of the final fit.
    duality_gap_ : float
        Its relative duality gap.
    converged_ : bool
        Whether it converged. If not, `fit` issues a `ConvergenceWarning`.
    n_support_ : int
        The total number of support vectors.
    kernel_weights_ : ndarray of shape (n_kernels,)
        The weight of each kernel, in the order of the spec.
    metrics_ : dict or None
        The result of the evaluation.
    leaderboard_ : list of dict
        The candidates of the search, with their validation scores.
    warnings_ : list of str
        The warnings of the training job.
    feature_importances_ : ndarray of shape (n_features_in_,)
        Defined only if the model is additive, or permutation importance was measured.
    n_features_in_ : int
        The number of columns seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names. Defined only if X had string column names.

    Examples
    --------
    >>> model = KernelClassifier("linear", C=1, probability=False)
    >>> model.fit([[0], [1], [4], [5]], ["a", "a", "b", "b"]).predict([[0.5], [6]]).tolist()
    ['a', 'b']
    """

    _task = "classification"
    probability: bool

    def __init__(
        self,
        kernels: Any = None,
        *,
        loss: str | None = None,
        C: float | None = None,
        p: float = 1.33,
        rho: float | None = None,
        normalize: str | None = None,
        scale: str = "auto",
        centers: int | str | None = None,
        device: str = "auto",
        solver: str = "auto",
        tolerance: float = 1e-4,
        search: dict[str, Any] | None = None,
        evaluate: str = "none",
        importance: bool | None = None,
        compare: list[str] | None = None,
        probability: bool = True,
        class_weight: str | dict[Any, float] | None = None,
        positive_class: Any = None,
        decision_threshold: float | dict[str, Any] | None = None,
        views: dict[str, list[str]] | None = None,
        time: str | bool | None = None,
        ignore: list[str] | None = None,
        time_limit: float | None = None,
        seed: int = 0,
        tags: dict[str, str] | None = None,
    ) -> None:
        self._store_parameters(locals())

    def fit(self, X: Any, y: Any, weight: Any = None, groups: Any = None) -> Self:
        """Train the model, after searching for any hyperparameter that was left as None.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            NaN is a missing value. A data frame may hold categories and dates.
        y : array-like of shape (n_samples,)
            The class labels.
        weight : array-like of shape (n_samples,), optional
            A multiplier of each row's C, and its weight in the metrics.
        groups : array-like of shape (n_samples,), optional
            Rows with equal values stay together in every split.

        Returns
        -------
        self
        """
        table, y = self._validate_input(X, None), self._validate_targets(y)
        if y.dtype.kind not in "biuU" and not (y.dtype.kind == "f" and (y == np.rint(y)).all()):
            check_classification_targets(y)
        classes = np.unique(y)
        codes = np.searchsorted(classes, y)
        if y.dtype.kind in "iuf" and np.abs(classes).max() < 2**53:
            target = _build_column_table("target", y)
        elif y.dtype.kind == "b":
            target = _build_column_table("target", y, "boolean")
        else:
            target = _build_column_table("target", codes, "category", list(map(str, classes)))
        self._fit_table(table, target, weight, groups)
        # The model sorts non-numeric labels as strings, and omits classes of total weight 0.
        names: list[Any] = classes.tolist() if not target.levels else target.levels["target"]
        self.classes_ = classes[[names.index(label) for label in self.model_.metadata.labels]]
        self.threshold_ = self.model_.threshold
        self.decision_threshold_ = self.model_.decision_threshold
        is_binary = len(self.classes_) == 2
        self.positive_class_ = self.classes_[self.model_.positive_index] if is_binary else None
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute the scores of `X`.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            For two classes, positive for `classes_[1]` unless a decision threshold moves that
            point. For more, each class's minimum margin against any other class.
        """
        return self._predict_encoded(X).scores

    def predict(self, X: Any) -> np.ndarray:
        """Predict the class of each row of `X`.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        predicted = self._predict_encoded(X).predicted
        return self.classes_[predicted]

    @available_if(lambda self: self.probability)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Compute calibrated class probabilities for `X`.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            In the order of `classes_`.
        """
        probabilities = self._predict_encoded(X).probabilities
        if probabilities is None:
            raise ValueError(
                "The model was fitted with probability=False. Fit it with probability=True."
            )
        return probabilities


class KernelRegressor(RegressorMixin, _KernelEstimator):
    """Support vector regression or kernel ridge regression, with one kernel or many.

    Parameters
    ----------
    kernels : str, dict, list or None, default=None
        Kernel specs as in docs/job-spec.md, one such spec, or the name of a kernel type. Several
        kernels are weighted by multiple kernel learning, unless each has a `weight`. None searches
        for the kernels and learns their column `scales`. With "precomputed", X is the Gram matrix.
    loss : {"epsilon_insensitive", "squared"} or None, default=None
        None selects it, and is "epsilon_insensitive" if `kernels` or `epsilon` is set.
    C : float or None, default=None
        The penalty on errors, as in LIBSVM. None searches for it.
    epsilon : float or None, default=None
        The size up to which errors have no loss. None is 0.1 times the standard deviation of y.
    p : float, default=1.33
        The norm on the kernel weights, at least 1. Values near 1 give sparse weights.
    rho : float or None, default=None
        The coefficient of the penalty (rho / 2)·‖d‖ₚ² on the kernel weights d. None fixes ‖d‖ₚ = 1.
    normalize : {"none", "trace", "variance"} or None, default=None
        What each kernel is divided by. None means "variance" if weights are learned, else "none".
    scale : {"auto", "none", "standard", "minmax", "quantile", "robust"}, default="auto"
        How features are scaled and encoded.
    target_transform : {"auto", "none", "log"} or None, default=None
        "log" fits log(y + `target_offset`), and "auto" does if y is skewed. Predictions stay in the
        units of y. None is "none" if `kernels` or `C` is given, and otherwise "auto".
    target_offset : float or None, default=None
        The offset of `target_transform="log"`. None derives it from y.
    intervals : bool or None, default=None
        Whether to calibrate `predict_interval`. None does, unless `kernels` and `C` are set and
        `evaluate` is "none".
    centers : int, "all" or None, default=None
        The number of Nyström centers, which implies the squared loss. "all" is the exact fit.
        None selects by the number of rows, and is "all" if `kernels` is set.
    device : {"auto", "cpu", "cuda"}, default="auto"
        There is no GPU backend, so "auto" is "cpu", and "cuda" is an error.
    solver : {"auto", "smo"}, default="auto"
        "smo" is SMO-MKL as published, which requires p > 1. "auto" selects the fastest method.
    tolerance : float, default=1e-4
        The relative duality gap at which to stop.
    search : dict or None, default=None
        Lists of `C`, `gamma` and `p` to search, and the search's `folds` and `metric`. None uses
        automatic grids and 5 folds.
    evaluate : {"none", "cv"}, default="none"
        "cv" cross-validates the whole procedure, including any search, and sets `metrics_`.
    importance : bool or None, default=None
        Whether the evaluation measures permutation importance. None measures it if the model is
        not additive and the cost is small.
    views : dict of str to list of str, or None, default=None
        Named groups of columns, which a kernel's `columns` can refer to.
    time : str, False or None, default=None
        The column of X by which splits train on earlier rows and validate on later ones. None
        selects a date column that the rows are sorted by, and False shuffles.
    ignore : list of str or None, default=None
        The columns to leave out. The columns of an array are named "1", "2" and so on.
    time_limit : float or None, default=None
        The seconds after which `fit` returns the best model so far.
    seed : int, default=0
        The random seed of folds and samples.
    tags : dict of str to str, or None, default=None
        Labels to store with the model.

    Attributes
    ----------
    model_ : Model
        The trained model. `model_.save(file)` writes a model file.
    spec_ : dict
        The job spec, with every default and searched value filled in.
    objective_ : float
        The objective value of the final fit.
    duality_gap_ : float
        Its relative duality gap.
    converged_ : bool
        Whether it converged. If not, `fit` issues a `ConvergenceWarning`.
    n_support_ : int
        The total number of support vectors.
    kernel_weights_ : ndarray of shape (n_kernels,)
        The weight of each kernel, in the order of the spec.
    metrics_ : dict or None
        The result of the evaluation.
    leaderboard_ : list of dict
        The candidates of the search, with their validation scores.
    warnings_ : list of str
        The warnings of the training job.
    feature_importances_ : ndarray of shape (n_features_in_,)
        Defined only if the model is additive, or permutation importance was measured.
    n_features_in_ : int
        The number of columns seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names. Defined only if X had string column names.

    Examples
    --------
    >>> model = KernelRegressor("linear", C=100, epsilon=0.001)
    >>> model.fit([[0], [1], [2], [3]], [0, 2, 4, 6]).predict([[5]]).round(1).tolist()
    [10.0]
    """

    _task = "regression"

    def __init__(
        self,
        kernels: Any = None,
        *,
        loss: str | None = None,
        C: float | None = None,
        epsilon: float | None = None,
        p: float = 1.33,
        rho: float | None = None,
        normalize: str | None = None,
        scale: str = "auto",
        target_transform: str | None = None,
        target_offset: float | None = None,
        intervals: bool | None = None,
        centers: int | str | None = None,
        device: str = "auto",
        solver: str = "auto",
        tolerance: float = 1e-4,
        search: dict[str, Any] | None = None,
        evaluate: str = "none",
        importance: bool | None = None,
        views: dict[str, list[str]] | None = None,
        time: str | bool | None = None,
        ignore: list[str] | None = None,
        time_limit: float | None = None,
        seed: int = 0,
        tags: dict[str, str] | None = None,
    ) -> None:
        self._store_parameters(locals())

    def fit(self, X: Any, y: Any, weight: Any = None, groups: Any = None) -> Self:
        """Train the model, after searching for any hyperparameter that was left as None.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            NaN is a missing value. A data frame may hold categories and dates.
        y : array-like of shape (n_samples,)
            The target values.
        weight : array-like of shape (n_samples,), optional
            A multiplier of each row's C, and its weight in the metrics.
        groups : array-like of shape (n_samples,), optional
            Rows with equal values stay together in every split.

        Returns
        -------
        self
        """
        table = self._validate_input(X, None)
        return self._fit_table(
            table, _build_column_table("target", self._validate_targets(y)), weight, groups
        )

    def predict(self, X: Any) -> np.ndarray:
        """Predict the target of each row of `X`.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        return self._predict_encoded(X).predicted

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Compute a conformal prediction interval for each row of `X`.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
        coverage : float, default=0.9
            The fraction of new rows whose target should lie in their interval.

        Returns
        -------
        ndarray of shape (n_samples, 2)
            The lower and upper bounds.
        """
        predictions = self._predict_encoded(X).predicted
        return self.model_.compute_intervals(predictions, coverage)


class KernelOneClass(OutlierMixin, _KernelEstimator):
    """A one-class SVM for outlier detection, with one kernel or many.

    Parameters
    ----------
    kernels : str, dict, list or None, default=None
        Kernel specs as in docs/job-spec.md, one such spec, or the name of a kernel type. Several
        kernels are weighted by multiple kernel learning. None uses a Gaussian kernel. With
        "precomputed", X is the Gram matrix.
    nu : float, default=0.1
        The fraction of training rows that are outliers.
    p : float, default=1.33
        The norm on the kernel weights, at least 1. Values near 1 give sparse weights.
    rho : float or None, default=None
        The coefficient of the penalty (rho / 2)·‖d‖ₚ² on the kernel weights d. None fixes ‖d‖ₚ = 1.
    normalize : {"none", "trace", "variance"} or None, default=None
        What each kernel is divided by. None means "variance" if weights are learned, else "none".
    scale : {"auto", "none", "standard", "minmax", "quantile", "robust"}, default="auto"
        How features are scaled and encoded.
    device : {"auto", "cpu", "cuda"}, default="auto"
        There is no GPU backend, so "auto" is "cpu", and "cuda" is an error.
    solver : {"auto", "smo"}, default="auto"
        "smo" is SMO-MKL as published, which requires p > 1. "auto" selects the fastest method.
    tolerance : float, default=1e-4
        The relative duality gap at which to stop.
    evaluate : {"none", "cv"}, default="none"
        "cv" cross-validates the whole procedure, including any search, and sets `metrics_`.
    importance : bool or None, default=None
        Whether the evaluation measures permutation importance. None measures it if the model is
        not additive and the cost is small.
    views : dict of str to list of str, or None, default=None
        Named groups of columns, which a kernel's `columns` can refer to.
    time : str, False or None, default=None
        The column of X by which splits train on earlier rows and validate on later ones. None
        selects a date column that the rows are sorted by, and False shuffles.
    ignore : list of str or None, default=None
        The columns to leave out. The columns of an array are named "1", "2" and so on.
    time_limit : float or None, default=None
        The seconds after which `fit` returns the best model so far.
    seed : int, default=0
        The random seed of folds and samples.
    tags : dict of str to str, or None, default=None
        Labels to store with the model.

    Attributes
    ----------
    offset_ : float
        Always 0: `decision_function` equals `score_samples`.
    model_ : Model
        The trained model. `model_.save(file)` writes a model file.
    spec_ : dict
        The job spec, with every default and searched value filled in.
    objective_ : float
        The objective value of the final fit.
    duality_gap_ : float
        Its relative duality gap.
    converged_ : bool
        Whether it converged. If not, `fit` issues a `ConvergenceWarning`.
    n_support_ : int
        The total number of support vectors.
    kernel_weights_ : ndarray of shape (n_kernels,)
        The weight of each kernel, in the order of the spec.
    metrics_ : dict or None
        The result of the evaluation.
    leaderboard_ : list of dict
        The candidates of the search, with their validation scores.
    warnings_ : list of str
        The warnings of the training job.
    feature_importances_ : ndarray of shape (n_features_in_,)
        Defined only if the model is additive, or permutation importance was measured.
    n_features_in_ : int
        The number of columns seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names. Defined only if X had string column names.

    Examples
    --------
    >>> model = KernelOneClass(nu=0.2).fit([[row / 10] for row in range(20)])
    >>> model.predict([[50]]).tolist()
    [-1]
    """

    _task = "one_class"

    def __init__(
        self,
        kernels: Any = None,
        *,
        nu: float = 0.1,
        p: float = 1.33,
        rho: float | None = None,
        normalize: str | None = None,
        scale: str = "auto",
        device: str = "auto",
        solver: str = "auto",
        tolerance: float = 1e-4,
        evaluate: str = "none",
        importance: bool | None = None,
        views: dict[str, list[str]] | None = None,
        time: str | bool | None = None,
        ignore: list[str] | None = None,
        time_limit: float | None = None,
        seed: int = 0,
        tags: dict[str, str] | None = None,
    ) -> None:
        self._store_parameters(locals())

    def fit(self, X: Any, y: Any = None, weight: Any = None, groups: Any = None) -> Self:
        """Train the model, after searching for any hyperparameter that was left as None.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            NaN is a missing value. A data frame may hold categories and dates.
        y : ignored
        weight : array-like of shape (n_samples,), optional
            A multiplier of each row's C, and its weight in the metrics.
        groups : array-like of shape (n_samples,), optional
            Rows with equal values stay together in every split.

        Returns
        -------
        self
        """
        self._fit_table(self._validate_input(X, None), None, weight, groups)
        self.offset_ = 0.0
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute the scores of `X`.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
            Non-negative for inliers.
        """
        return self._predict_encoded(X).scores

    def score_samples(self, X: Any) -> np.ndarray:
        """Return `decision_function(X)`, whose threshold is already 0."""
        return self.decision_function(X)

    def predict(self, X: Any) -> np.ndarray:
        """Classify each row of `X` as an inlier or an outlier.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
            1 for inliers and -1 for outliers.
        """
        return np.where(self._predict_encoded(X).predicted, 1, -1)
