"""The datasets, specs and baselines that `python -m benchmarks` runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from scipy import sparse
from sklearn.datasets import load_svmlight_file
from sklearn.feature_extraction.text import TfidfTransformer

SVM_PEERS = ("oneDAL", "scikit-learn", "LIBSVM")
UCI_BANDWIDTHS = (0.5, 1, 2, 5, 7, 10, 12, 15, 17, 20)

SpecFields = dict[str, Any]


@dataclass(frozen=True)
class WorkloadData:
    """A LIBSVM file in the data directory, or generated data.

    Attributes
    ----------
    name : str
        The file is NAME.libsvm.gz. "additive" and "binary" are generated.
    n_rows : int or None
        The size of a seeded sample, or None for all rows.
    preprocessing : {"none", "standard", "tfidf", "head"}
        "head" takes the first `n_rows` rows instead of a sample, and does not scale them.
    n_features : int
        The width of generated data.
    """

    name: str
    n_rows: int | None = None
    preprocessing: Literal["none", "standard", "tfidf", "head"] = "none"
    n_features: int = 20

    def load(self, directory: Path | None, is_regression: bool) -> tuple[Any, np.ndarray]:
        rng = np.random.default_rng(0)
        if self.name in ("additive", "binary"):
            return self._generate_data(rng, is_regression)
        X, y = load_svmlight_file(f"{directory}/{self.name}.libsvm.gz")
        if self.n_rows:
            order = np.arange(len(y)) if self.preprocessing == "head" else rng.permutation(len(y))
            X, y = X[order[: self.n_rows]], y[order[: self.n_rows]]
        if self.preprocessing == "tfidf":
            return sparse.csr_array(TfidfTransformer().fit_transform(X)), y
        X = X.toarray()
        if self.preprocessing == "standard":
            X = (X - X.mean(axis=0)) / np.where(X.std(axis=0) > 0, X.std(axis=0), 1)
        if is_regression:
            y = (y - y.mean()) / y.std()
        return X, y

    def _generate_data(self, rng: np.random.Generator, is_regression: bool) -> tuple[Any, Any]:
        assert self.n_rows is not None
        X = rng.normal(size=(self.n_rows, self.n_features))
        signal = (
            np.sin(2 * X[:, 0]) + X[:, 1] ** 2 + np.abs(X[:, 2]) + (X[:, 3] + np.sign(X[:, 4])) / 2
        )
        y = signal - np.median(signal) + rng.normal(size=len(X))
        features = (X > 0.8) * 1.0 if self.name == "binary" else X
        return features, y if is_regression else np.sign(y)


@dataclass(frozen=True)
class Workload:
    """One fit, and the baselines that it is compared with.

    Attributes
    ----------
    name : str
    data : WorkloadData
    spec : dict
        The estimator's parameters.
    peers : tuple of str
        Keys of `SOLVERS`. The first should be the fastest.
    reference : Workload or None
        Another Kernmill fit, which is the baseline instead of `peers`.
    target_speedup : float or None
        The target for the fastest peer's time over Kernmill's.
    time_prediction : bool
        Whether prediction is also timed.
    time_smo : bool
        Whether the fit is also timed with `solver="smo"`.
    """

    name: str
    data: WorkloadData
    spec: SpecFields
    peers: tuple[str, ...] = SVM_PEERS
    reference: "Workload | None" = None
    target_speedup: float | None = None
    time_prediction: bool = False
    time_smo: bool = False

    @property
    def is_regression(self) -> bool:
        return "epsilon" in self.spec


def _make_scaled_data(name: str, n_rows: int | None = None) -> WorkloadData:
    return WorkloadData(name, n_rows, "standard")


def _make_gaussian_spec(C: float, gamma: float | list[float], **fields: Any) -> SpecFields:
    return {"kernels": [{"type": "gaussian", "gamma": gamma}], "C": C, **fields}


def make_kernel_spec(kernel_type: str, C: float) -> SpecFields:
    return {"kernels": [{"type": kernel_type}], "C": C}


def make_mkl_spec(kernels: list[SpecFields], C: float = 100, p: float = 1.33) -> SpecFields:
    return {"kernels": kernels, "C": C, "p": p, "rho": 1, "normalize": "trace", "tolerance": 1e-3}


def make_gaussian_bank(n_kernels: int) -> list[SpecFields]:
    gammas = (2 ** np.linspace(-10, 2, n_kernels)).tolist()
    return [{"type": "gaussian", "gamma": gammas, "columns": "all"}]


def _make_uci_bank(bandwidths: Any = UCI_BANDWIDTHS) -> list[SpecFields]:
    """Return Gaussians and three polynomials, on all columns and on each column."""
    kernels: list[SpecFields] = [
        {"type": "gaussian", "gamma": [1 / (2 * bandwidth**2) for bandwidth in bandwidths]},
        {"type": "polynomial", "degree": [1, 2, 3], "gamma": 1, "coef0": 1},
    ]
    return [kernel | {"columns": columns} for columns in ("all", "each") for kernel in kernels]


def _make_mkl_workload(name: str, data: WorkloadData, spec: SpecFields) -> Workload:
    return Workload(name, data, spec, peers=("wrapper",), time_smo=True)


def _make_sonar_workload(p: float) -> Workload:
    spec = make_mkl_spec(_make_uci_bank(), p=p)
    return _make_mkl_workload(f"Sonar, 793 kernels, p={p}", _make_scaled_data("sonar", 166), spec)


def _make_gaussian_reference(data: WorkloadData, C: float, gamma: float) -> Workload:
    return Workload("one Gaussian", data, _make_gaussian_spec(C, gamma, tolerance=1e-3))


def _make_bank_workload(data: WorkloadData, reference_C: float, reference_gamma: float) -> Workload:
    reference = _make_gaussian_reference(data, reference_C, reference_gamma)
    spec = make_mkl_spec(make_gaussian_bank(50))
    return Workload(f"{data.name}, 50 Gaussians", data, spec, reference=reference)


def _make_stump_workload(n_rows: int) -> Workload:
    data, spec = WorkloadData("additive", n_rows), make_kernel_spec("stump", 0.1)
    return Workload(f"stump, {n_rows:,} × 20", data, spec, peers=("boosted trees",))


def _build_single_kernel_section() -> list[Workload]:
    scaled, gaussian = _make_scaled_data, _make_gaussian_spec
    a9a = WorkloadData("a9a")
    imdb, news20 = (WorkloadData(name, preprocessing="tfidf") for name in ("imdb", "news20-bin"))
    return [
        Workload("a9a, C=1", a9a, gaussian(1, 1 / 123), time_prediction=True),
        Workload("a9a, C=100", a9a, gaussian(100, 0.05)),
        Workload(
            "cod-rna, Gaussian",
            scaled("cod-rna", 40_000),
            gaussian(10, 0.125),
            time_prediction=True,
        ),
        Workload(
            "cod-rna, perceptron",
            scaled("cod-rna", 16_000),
            make_kernel_spec("perceptron", 10),
            peers=("scikit-learn",),
        ),
        Workload("usps", WorkloadData("usps"), gaussian(10, 1 / 128)),
        Workload("letter", scaled("letter"), gaussian(10, 0.125)),
        Workload("cadata", scaled("cadata"), gaussian(10, 0.125, epsilon=0.1)),
        Workload("imdb", imdb, gaussian(1, 1), target_speedup=6),
        Workload("news20-bin", news20, gaussian(1, 1), target_speedup=6),
        Workload("a1a", WorkloadData("a1a"), gaussian(1, 0.05)),
        Workload("heart", scaled("heart"), gaussian(1, 1 / 13)),
    ]


def _build_other_shapes_section() -> list[Workload]:
    scaled, gaussian = _make_scaled_data, _make_gaussian_spec
    imdb = WorkloadData("imdb.test", 10_000, "tfidf")
    return [
        Workload("pendigits", scaled("pendigits"), gaussian(10, 1 / 16)),
        Workload("svmguide1", scaled("svmguide1"), gaussian(10, 1 / 4)),
        Workload("leaves100", scaled("leaves100"), gaussian(10, 1 / 192)),
        Workload("splice, test part", scaled("splice.test"), gaussian(10, 1 / 60)),
        Workload("mfeat", scaled("mfeat"), gaussian(10, 1 / 649), target_speedup=3),
        Workload("letter, test part", scaled("letter.test"), gaussian(10, 1 / 16)),
        Workload("imdb, linear", imdb, make_kernel_spec("linear", 1)),
        Workload("usps, test part", scaled("usps.test"), gaussian(10, 1 / 256), target_speedup=3),
    ]


def _build_untuned_section() -> list[Workload]:
    scaled, gaussian = _make_scaled_data, _make_gaussian_spec
    return [
        Workload("abalone", scaled("abalone"), gaussian(10, 1 / 8, epsilon=0.1)),
        Workload("w1a, test part", WorkloadData("w1a.test"), gaussian(1, 0.05)),
        Workload("ijcnn1", scaled("ijcnn1-cont", 30_000), gaussian(10, 1 / 12)),
    ]


def _build_mkl_section() -> list[Workload]:
    a9a, cod_rna = WorkloadData("a9a", 4781, "head"), _make_scaled_data("cod-rna", 4000)
    bank = make_gaussian_bank(50)
    return [
        *(_make_sonar_workload(p) for p in (1.1, 1.33, 2)),
        _make_mkl_workload("a9a, 4,781 rows, 50 Gaussians", a9a, make_mkl_spec(bank)),
        _make_mkl_workload("a9a, 4,781 rows, C=1", a9a, make_mkl_spec(bank, C=1)),
        _make_mkl_workload("cod-rna, 4,000 rows, 50 Gaussians", cod_rna, make_mkl_spec(bank)),
    ]


def _build_scale_section() -> list[Workload]:
    leaves, sonar = _make_scaled_data("leaves100"), _make_sonar_workload(1.33)
    stump = _make_stump_workload(1_000_000)
    return [
        _make_bank_workload(WorkloadData("a9a"), 2, 0.5),
        _make_bank_workload(WorkloadData("w8a"), 2, 0.17),
        _make_bank_workload(WorkloadData("news20-bin", preprocessing="tfidf"), 10, 1),
        # 100 classes make 4,950 small binary problems, which exercises the batched MKL solver.
        Workload(
            "leaves100, 3 Gaussians",
            leaves,
            _make_gaussian_spec(10, [1 / 400, 1 / 100, 1 / 25], p=2, tolerance=1e-3),
            reference=_make_gaussian_reference(leaves, 10, 1 / 100),
        ),
        Workload(
            "Sonar, 100,040 kernels",
            sonar.data,
            make_mkl_spec(_make_uci_bank(np.geomspace(0.5, 20, 1637))),
            reference=sonar,
        ),
        stump,
        Workload(
            "stump, ten times the rows",
            stump.data,
            stump.spec,
            reference=_make_stump_workload(100_000),
        ),
    ]


def build_full_suite() -> dict[str, list[Workload]]:
    """Return the workloads of `--data`, by section title."""
    return {
        "One kernel": _build_single_kernel_section(),
        "Other shapes": _build_other_shapes_section(),
        "Not tuned on": _build_untuned_section(),
        "Many kernels": _build_mkl_section(),
        "Scale": _build_scale_section(),
    }


def build_quick_suite() -> dict[str, list[Workload]]:
    """Return the workloads of `--quick`, by section title."""
    continuous = WorkloadData("additive", 8000, n_features=8)
    binary = WorkloadData("binary", 8000, n_features=60)
    mkl_spec = make_mkl_spec(_make_uci_bank())
    workloads = [
        Workload("continuous", continuous, _make_gaussian_spec(1, 0.125), time_prediction=True),
        Workload("0/1", binary, _make_gaussian_spec(1, 0.02)),
        Workload("regression", continuous, _make_gaussian_spec(1, 0.125, epsilon=0.1)),
        _make_mkl_workload("273 kernels", WorkloadData("additive", 200), mkl_spec),
        _make_stump_workload(50_000),
    ]
    return {"Generated data": workloads}


def build_scaling_series() -> dict[str, list[tuple[int, Workload]]]:
    """Return the workloads of `--plots`, by axis name, each with its value on that axis."""
    by_rows, by_kernels = [], []
    for n_rows in (1000, 3000, 10_000, 30_000, 59_535):
        data = _make_scaled_data("cod-rna", n_rows)
        by_rows.append((n_rows, Workload(f"{n_rows} rows", data, _make_gaussian_spec(10, 0.125))))
    sonar = _make_scaled_data("sonar", 166)
    for n_bandwidths in (1, 10, 100):
        spec = make_mkl_spec(_make_uci_bank(np.geomspace(0.5, 20, n_bandwidths)))
        n_kernels = 61 * (n_bandwidths + 3)
        by_kernels.append((n_kernels, _make_mkl_workload(f"{n_bandwidths} widths", sonar, spec)))
    return {"rows": by_rows, "kernels": by_kernels}
