"""Reads version 1 of the stored encoder, which model file formats 1 and 2 hold."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kernmill_solver.preprocessing.base import FeatureGenerator, Transformer, pack_transformers
from kernmill_solver.preprocessing.date_cycles import DateCycleEncoder
from kernmill_solver.preprocessing.imputation import Imputer, MissingIndicator
from kernmill_solver.preprocessing.one_hot import LevelVocabulary, OneHotEncoder
from kernmill_solver.preprocessing.scaling import AffineScaler, QuantileScaler
from kernmill_solver.tables.names import exclude_names


def upgrade_from_version_1(
    header: dict[str, Any], arrays: Mapping[str, np.ndarray]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the header and arrays in version 2, for the caller to validate.

    Version 1 holds the text of infrequent levels, which is replaced with its hashes here.
    """
    cycles: dict[str, list[str]] = {}
    for feature, cycle in header["cycles"]:
        cycles.setdefault(feature, []).append(cycle)
    vocabularies = {}
    for feature, columns, infrequent in header["categories"]:
        levels = [level for level in columns if level is not None]
        vocabularies[feature] = LevelVocabulary.from_levels(levels, None in columns, infrequent)
    candidates: list[FeatureGenerator] = [
        MissingIndicator(header["flagged"]),
        DateCycleEncoder(cycles),
        OneHotEncoder(vocabularies),
    ]
    generators = [generator for generator in candidates if generator.n_outputs]

    numeric_features = exclude_names(header["features"], vocabularies)
    flagged = set(header["flagged"])
    missing_columns = [index for index, name in enumerate(numeric_features) if name in flagged]
    imputer = Imputer(numeric_features, arrays["fill"], np.array(missing_columns, np.intp))
    scaler: Transformer
    if len(arrays["knots"]):
        scaler = QuantileScaler(
            numeric_features, arrays["knots"], arrays["ranks"], arrays["starts"]
        )
    else:
        scaler = AffineScaler(numeric_features, arrays["shift"], arrays["divisor"])

    upgraded_header = {
        "features": header["features"],
        "is_sparse": header["is_sparse"],
        "scaler": scaler.type_name,
        "generators": [{"type": step.type_name, "features": step.features} for step in generators],
    }
    upgraded_arrays = {"absent_columns": np.array(header["unseen"], np.intp)}
    return upgraded_header, upgraded_arrays | pack_transformers([imputer, scaler, *generators])
