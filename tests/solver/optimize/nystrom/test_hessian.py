import numpy as np

from kernmill_solver.optimize.nystrom.hessian import _draw_weighted_rows


def test_sample_weights_are_positive_when_centers_hold_all_curvature():
    """That happens with separable classes, because the centers are the rows near the boundary."""
    is_center = np.arange(1000) < 100
    weights = np.where(is_center, np.geomspace(1, 1e-4, 1000), 1e-9)
    weights[0] = 1000
    _, sample_weights = _draw_weighted_rows(weights, is_center, 150, np.random.default_rng(0))
    assert (sample_weights > 0).all()
