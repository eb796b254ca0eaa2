"""Training rows in the compact form from which batches of pairwise distances are computed."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from kernmill_solver.common.types import Matrix


@dataclass(frozen=True)
class CompactFeatures:
    """Centered float32 columns, with each one-hot group replaced by one column of level codes.

    A feature is a table column, and owns one or more matrix columns, which share its scale.

    Attributes
    ----------
    columns : ndarray of shape (n_columns, n_rows)
    caps : ndarray of shape (n_columns,)
        The distance from x to z is min(|x − z|, cap): cap is 1 for codes, and otherwise infinite.
    multiplicities : ndarray of shape (n_columns,)
        2 for codes, because two levels differ in two one-hot columns, and otherwise 1.
    owners : ndarray of shape (n_columns,)
        The index of each column's feature.
    spreads : ndarray of shape (n_features,)
        The divisor of each feature's columns, or 0 if the feature is constant.
    documents : dict of int to csr_array
        The TF-IDF block of each text feature. These are not in `columns`.
    """

    columns: np.ndarray
    caps: np.ndarray
    multiplicities: np.ndarray
    owners: np.ndarray
    spreads: np.ndarray
    documents: dict[int, sparse.csr_array]

    @staticmethod
    def from_matrix(
        X: Matrix, owners: np.ndarray, n_features: int, document_features: Collection[int] = ()
    ) -> "CompactFeatures":
        """Convert `X`, whose column j belongs to the feature `owners[j]`."""
        documents = {
            feature: sparse.csr_array(X[:, np.flatnonzero(owners == feature)], dtype=np.float32)
            for feature in document_features
        }
        kept = np.flatnonzero(~np.isin(owners, list(documents)))
        values, owners = X[:, kept].T, owners[kept]
        values = values if isinstance(values, np.ndarray) else values.toarray()
        is_varying = (values != values[:, :1]).any(axis=1)
        values, owners = values[is_varying], owners[is_varying]
        is_binary = ((values == 0) | (values == 1)).all(axis=1)
        is_kept, is_code = np.ones(len(values), bool), np.zeros(len(values), bool)
        for feature in np.flatnonzero(np.bincount(owners[is_binary]) > 1):
            group = np.flatnonzero(is_binary & (owners == feature))
            if values[group].sum(axis=0).max() == 1:
                values[group[0]] = np.arange(1, len(group) + 1) @ values[group]
                is_code[group[0]], is_kept[group[1:]] = True, False
        values, owners, is_code = values[is_kept], owners[is_kept], is_code[is_kept]
        values -= np.where(is_code, 0, values.mean(axis=1))[:, None]
        spreads = np.zeros(n_features)
        np.maximum.at(spreads, owners, np.where(is_binary[is_kept], 1, values.std(axis=1)))
        spreads[owners[is_code]] = spreads[list(documents)] = 1
        columns = np.ascontiguousarray(values / spreads[owners, None], np.float32)
        caps = np.where(is_code, 1, np.inf).astype(np.float32)
        return CompactFeatures(columns, caps, 1.0 + is_code, owners, spreads, documents)

    def to_column_scales(self, feature_scales: np.ndarray) -> np.ndarray:
        """Convert scales of shape (n_features,) to factors of shape (n_columns,)."""
        return (feature_scales[self.owners] * self.multiplicities).astype(np.float32)

    def compute_document_distances(
        self, rows: np.ndarray, centers: np.ndarray
    ) -> dict[int, np.ndarray]:
        """Return the squared distances from `rows` to `centers` in each text feature."""
        distances = {}
        for feature, block in self.documents.items():
            left, right = block[rows], block[centers]
            norms = left.power(2).sum(axis=1)[:, None] + right.power(2).sum(axis=1)
            distances[feature] = np.maximum(norms - 2 * (left @ right.T).toarray(), 0)
        return distances
