"""Steps that learn from stored embeddings by kernel ridge regression."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar

import numpy as np

from raycap.engine.resources import Resources, Work
from raycap.retrieval.settings import Ridge
from raycap.steps.core.contract import Context, Facts, Input
from raycap.steps.core.learner import Learner
from raycap.steps.core.stage import StagedStep
from raycap.steps.retrieval.pool import on_a_worker, pool_rows
from raycap.store.results import Result

_RIDGE = "ridge.safetensors"


class Regression(StagedStep, Learner, Ridge):
    work: ClassVar[Work] = "inference"

    embeddings: Annotated[str, Input("embeddings")]
    """The step that gives the embeddings."""

    def needs(self) -> tuple[Work, Resources] | None:
        return self.work, self.resources.model_copy(update={"gpus": 0})

    def fit_splits(self) -> tuple[str, ...]:
        return self.corpus_splits("train")

    def regress(
        self, context: Context, pool: Facts, targets: Mapping[str, Mapping[int, float]], width: int
    ) -> None:
        """`targets` has each readable training image's numbers that are not 0, by column. NaN is unknown."""
        fit = context.node.fit

        def work() -> None:
            from scipy.sparse import csr_array

            from raycap.retrieval.kernel_ridge import fit_ridge

            def chunks() -> Iterator[tuple[np.ndarray, Any]]:
                for ids, embeddings in pool_rows(fit, pool, targets):
                    matrix = np.zeros((len(ids), width))
                    for row, key in enumerate(ids):
                        matrix[row, list(targets[key])] = list(targets[key].values())
                    yield embeddings, csr_array(matrix)

            fit.write(_RIDGE, fit_ridge(chunks, len(targets), self).stored())

        on_a_worker(context, work)


def regression_in(fit: Result) -> Any:
    from raycap.retrieval.kernel_ridge import KernelRidge

    return KernelRidge.opened(fit.read(_RIDGE))
