"""The constants that decide how a job searches, calibrates and evaluates at each data size."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainingConfig:
    """Settings that are not part of the job spec. All processes of a job must use the same ones.

    Parameters
    ----------
    kernel_families : tuple of str
        The kernels to try, fastest first, when the spec names none.
    screening_rows, screening_classes : int
        The sample size of the screening stage. At the default size, the Gram matrices of all five
        default kernels fit in the cache.
    refinement_rows : int
        The sample size of the refinement stage.
    default_screening_rows : int
        Replaces `screening_rows` if the winner then meets learned kernels in the comparison stage.
    default_kernel_families : tuple of str
        Replaces `kernel_families` in such a job if it has more rows than that sample, and no
        refinement stage.
    min_refined_rows : int
        From this many rows, a default classifier is selected by the refinement stage.
    max_screened_rows : int
        With more rows, a default job has only learned kernels, whose fit takes linear time.
    comparison_rows : int
        The maximum number of training rows, and of held-out rows, in a fit of the comparison stage.
    comparison_held_out_rows : int
        The comparison stage uses folds until it has this many held-out rows.
    max_learned_sparse_columns : int
        Sparse data with more columns gets no learned scales unless the spec asks for them.
    max_exact_rows : int
        If a dual problem has more rows, a default job fits a smooth loss on Nyström centers.
    center_cells, min_centers, max_centers : int
        The number of centers times the number of rows, and the range of the number of centers.
    min_sampled_rows_per_class : int
        A sample has this many rows of each class, where the data does.
    cache_gram_matrices : bool
        Whether a search may cache Gram matrices where that is faster.
    max_scored_rows : int
        Cross-validation scores folds until it has this many rows. More would not usefully narrow
        the confidence interval.
    min_scored_rows, min_scored_rows_per_class : int
        Above `max_scored_rows`, a job that searches over kernels scores only enough for these.
    calibration_fold_rows : int
        If the first outer fold has this many held-out rows, they calibrate the final model.
    cross_calibration_rows, cross_calibration_minority_rows : int
        Two halves of a fold calibrate each other if each has this many rows, and this many outside
        its most frequent class.
    """

    kernel_families: tuple[str, ...] = ("stump", "perceptron", "laplacian", "gaussian")
    screening_rows: int = 2_000
    screening_classes: int = 16
    refinement_rows: int = 20_000
    default_screening_rows: int = 1_000
    default_kernel_families: tuple[str, ...] = ("perceptron", "gaussian")
    min_refined_rows: int = 5_000
    max_screened_rows: int = 100_000
    comparison_rows: int = 2_000
    comparison_held_out_rows: int = 350
    max_learned_sparse_columns: int = 1_000
    max_exact_rows: int = 11_000
    center_cells: int = 180_000_000
    min_centers: int = 2_500
    max_centers: int = 5_000
    min_sampled_rows_per_class: int = 50
    cache_gram_matrices: bool = True
    max_scored_rows: int = 50_000
    min_scored_rows: int = 20_000
    min_scored_rows_per_class: int = 500
    calibration_fold_rows: int = 5_000
    cross_calibration_rows: int = 500
    cross_calibration_minority_rows: int = 100


DEFAULT_TRAINING_CONFIG = TrainingConfig()
