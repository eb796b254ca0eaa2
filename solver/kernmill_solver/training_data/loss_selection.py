"""The loss that a spec states or implies."""

from kernmill_solver.spec import SMOOTH_LOSSES, JobSpec, LossName
from kernmill_solver.targets.spec_errors import make_spec_error

MARGIN_LOSS_BY_TASK: dict[str, LossName] = {
    "classification": "hinge",
    "regression": "epsilon_insensitive",
}
SMOOTH_LOSS_BY_TASK: dict[str, LossName] = {"classification": "logistic", "regression": "squared"}


def resolve_loss(spec: JobSpec) -> JobSpec:
    """Check `loss` against the other fields, and set it if `epsilon` or `centers` implies it."""
    task, loss, has_centers = str(spec.task), spec.loss, isinstance(spec.centers, int)
    if task == "one_class":
        if loss or has_centers:
            field = "loss" if loss else "centers"
            raise make_spec_error(field, "it does not apply to one_class. Remove it.")
        if any(kernel.scales == "learned" for kernel in spec.kernels or []):
            raise make_spec_error("kernels", "one_class has no labels to learn `scales` from.")
        return spec
    margin_loss, smooth_loss = MARGIN_LOSS_BY_TASK[task], SMOOTH_LOSS_BY_TASK[task]
    if loss is None and (spec.epsilon is not None or has_centers):
        loss = margin_loss if spec.epsilon is not None else smooth_loss
    if loss not in (None, margin_loss, smooth_loss):
        raise make_spec_error("loss", f'for {task}, it must be "{margin_loss}" or "{smooth_loss}".')
    if loss in SMOOTH_LOSSES and spec.epsilon is not None:
        raise make_spec_error("epsilon", f"it does not apply to the {loss} loss. Remove it.")
    if loss in SMOOTH_LOSSES and spec.solver == "smo":
        raise make_spec_error("solver", f'"smo" cannot fit the {loss} loss. Use "auto".')
    if loss == margin_loss and has_centers:
        message = f'they need `"loss": "{smooth_loss}"`, and the loss is "{loss}".'
        raise make_spec_error("centers", message)
    return spec.model_copy(update={"loss": loss})
