"""curvlinops's KFAC operator, on the layers it is made for and without its optional passes over the data."""

from itertools import count

from curvlinops import FisherType, KFACLinearOperator

from benchmarks.agreement import Factors, Results
from benchmarks.contenders import Step
from benchmarks.contenders.common import kronecker_layers
from benchmarks.workloads import Task


def prepare(task: Task, quantity: str) -> Step:
    layers = kronecker_layers(task)
    parameters = [parameter for layer in layers.values() for parameter in layer.parameters()]
    seeds = count()  # By default, each step would draw the same labels.

    def step() -> Results:
        task.plain_step()  # The operator runs a pass of its own, which leaves no gradient.
        operator = KFACLinearOperator(
            task.model,
            task.loss_fn,
            parameters,
            [(task.inputs, task.targets)],
            fisher_type=FisherType.MC if quantity == "KFAC" else FisherType.TYPE2,
            seed=next(seeds),
            check_deterministic=False,
            num_data=len(task.inputs),
            num_per_example_loss_terms=len(task.targets) // len(task.inputs),
        )
        operator.compute_kronecker_factors()
        state = operator.state_dict()
        return {name: Factors(state["gradient_covariances"][name], state["input_covariances"][name]) for name in layers}

    return step
