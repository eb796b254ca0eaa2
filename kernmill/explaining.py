"""The explanation methods that estimators and loaded models share."""

from collections.abc import Sequence
from typing import Any

from kernmill_solver.explain.explainer import Document, Explainer
from kernmill_solver.explain.explanation import Explanation
from kernmill_solver.explain.term_groups import GroupBy
from kernmill_solver.tables import Table


class ExplanationMixin:
    """Methods that return the API's documents whole, not in pages. See docs/explanations.md."""

    def _get_explainer(self) -> Explainer:
        raise NotImplementedError

    def _read_input(self, data: Any, **options: Any) -> Table:
        raise NotImplementedError

    def explain(
        self,
        data: Any,
        *,
        by: GroupBy | None = None,
        top: int | None = None,
        label: Any = None,
        support_vectors: int = 0,
        **options: Any,
    ) -> Explanation:
        """Split the score of each row into exact contributions. By column, they are Shapley values.

        Parameters
        ----------
        data : object
            Anything that `predict` takes.
        by : {"column", "view", "kernel"}, optional
            By default, `column` if the kernels allow it, else `view` if there are several.
        top : int, optional
            Keep only this many contributions of largest magnitude for each row.
        label : optional
            The class that positive contributions favor: the API's `class`. By default, the second
            of two classes, or the predicted one of more.
        support_vectors : int, default=0
            The number of most influential support vectors to list for each row.
        **options
            For a loaded model, how to read a file.

        Returns
        -------
        Explanation
        """
        explainer = self._get_explainer()
        return explainer.explain(self._read_input(data, **options), by, top, label, support_vectors)

    def curves(
        self,
        columns: Sequence[str] | None = None,
        *,
        label: Any = None,
        against: Any = None,
        points: int = 200,
        limit: int | None = None,
    ) -> Document:
        """Compute each feature's contribution to an additive model, as a function of its value.

        Parameters
        ----------
        columns : str or sequence of str, optional
            By default, all features in decreasing order of importance.
        label, against : optional
            The classes that positive and negative values favor.
        points : int, default=200
            The maximum number of points on a continuous curve.
        limit : int, optional
            The maximum number of curves.

        Returns
        -------
        dict
            `items` holds the curves.
        """
        names = [columns] if isinstance(columns, str) else columns
        return self._get_explainer().compute_curves(names, label, against, points, slice(limit))

    def ensemble(self, *, label: Any = None, against: Any = None) -> Document:
        """List the stumps whose vote is the score of a stump or histogram-intersection model.

        Parameters
        ----------
        label, against : optional
            The classes that positive and negative votes favor.

        Returns
        -------
        dict
            `items` holds the stumps, and `bias` the constant term.
        """
        return self._get_explainer().describe_ensemble(label, against)

    def importances(self) -> Document:
        """Rank the features by held-out permutation importance if measured, or by contribution.

        Returns
        -------
        dict
            `items` holds the features, most important first, and `method` names the measure.
        """
        return self._get_explainer().rank_features()

    def support_vectors(self, limit: int | None = 20) -> Document:
        """List the support vectors as training rows, in decreasing order of influence.

        Parameters
        ----------
        limit : int or None, default=20
            The maximum number to list.

        Returns
        -------
        dict
            `items` holds the support vectors, and `total` their number.
        """
        return self._get_explainer().list_support_vectors(slice(limit))
