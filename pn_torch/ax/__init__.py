"""Let Ax generate the trials of an integral. This module needs the ``ax`` extra.

Importing it registers the acquisition functions' input constructors with BoTorch, and the classes
that a generation strategy holds with Ax's storage.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from ax.adapter.registry import Generators
from ax.adapter.transforms.base import Transform
from ax.adapter.transforms.remove_fixed import RemoveFixed
from ax.core.parameter import ParameterType, RangeParameter
from ax.core.trial_status import TrialStatus
from ax.generation_strategy.generation_node import GenerationNode
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.generation_strategy.generator_spec import GeneratorSpec
from ax.generation_strategy.transition_criterion import MinTrials
from ax.generators.torch.botorch_modular.acquisition import Acquisition
from ax.generators.torch.botorch_modular.surrogate import SurrogateSpec
from ax.generators.torch.botorch_modular.utils import ModelConfig
from ax.storage.botorch_modular_registry import (
    register_acquisition,
    register_acquisition_function,
    register_model,
)
from ax.storage.transform_registry import register_transform
from botorch.acquisition.input_constructors import acqf_input_constructor
from torch import Tensor

from pn_torch.ax.storage import register_measures
from pn_torch.design import acquisition as acquisitions
from pn_torch.design.acquisition import DesignAcquisition, qBPN
from pn_torch.functionals import Functional, Integral, as_functional
from pn_torch.inference.result import Result
from pn_torch.measures import Empirical, Measure, MeasureLike, Product, Uniform, as_measure
from pn_torch.models import FunctionalGP
from pn_torch.quadrature import integrate_data
from pn_torch.tensors import as_count

__all__ = ["generation_strategy", "integrate_experiment", "register"]

# A model is fitted to no fewer values than this.
_FEWEST_VALUES = 3

# A range of more integers than this counts as an interval, which changes a mean by about 1e-8.
_MOST_INTEGERS = 4096


def generation_strategy(
    measure: MeasureLike | None = None,
    acquisition: type[DesignAcquisition] = qBPN,
    initial: int = 8,
    seed: int = 0,
    *,
    learn_noise: bool = False,
    **options: Any,
) -> GenerationStrategy:
    """Sobol trials, then those that most improve the integrals of the objectives.

    Ax's usual transforms clip and warp outcomes and take the logarithms of log-scale parameters,
    which changes the integral. This strategy fits a ``FunctionalGP`` to the raw numbers instead.

    Args:
        measure: A measure on the tunable parameters, in their own units. Its names are matched to
            theirs; without names it has their order. The default is uniform on the values that
            they can take.
        acquisition: The criterion's class.
        initial: The number of Sobol trials.
        seed: Fixes those.
        learn_noise: Whether the values have noise beyond their reported standard errors.
        **options: Further arguments of the criterion, such as ``loss``.
    """
    counts = {"transition_to": acquisition.__name__, "use_all_trials_in_exp": True}
    sobol = GenerationNode(
        name="Sobol",
        generator_specs=[GeneratorSpec(Generators.SOBOL, {"seed": as_count(seed, "seed")})],
        transition_criteria=[
            MinTrials(
                as_count(initial, "initial"),
                not_in_statuses=[TrialStatus.FAILED, TrialStatus.ABANDONED],
                **counts,
            ),
            MinTrials(
                _FEWEST_VALUES,
                only_in_statuses=[TrialStatus.COMPLETED],
                count_only_trials_with_data=True,
                **counts,
            ),
        ],
    )
    model = ModelConfig(FunctionalGP, {"learn_noise": learn_noise}, input_transform_classes=None)
    register_measures()  # a class of the user's may be newer than this module
    target = {} if measure is None else {"target": as_measure(measure)}
    settings = {
        "surrogate_spec": SurrogateSpec([model]),
        "acquisition_class": OnSearchSpace,
        "botorch_acqf_class": acquisition,
        "botorch_acqf_options": target | options,
        "transforms": [RemoveFixed, OwnUnits],
    }
    design = GenerationNode(
        name=acquisition.__name__,
        generator_specs=[GeneratorSpec(Generators.BOTORCH_MODULAR, settings)],
    )
    return GenerationStrategy(nodes=[sobol, design])


def integrate_experiment(
    experiment: Any,
    measure: MeasureLike | None = None,
    metrics: str | Sequence[str] | None = None,
    **inference: Any,
) -> Result:
    """The integrals of an experiment's metrics, from the raw data of its completed trials.

    Args:
        experiment: An Ax ``Client`` or ``Experiment``, however its trials were generated.
        measure: As in :func:`generation_strategy`.
        metrics: The names of the outputs. The default is the objective's metrics. A trial counts
            if it has all of them, each at its last step; a standard error is taken as noise.
        **inference: Options of :func:`~pn_torch.integrate_data`.
    """
    experiment = getattr(experiment, "_experiment", experiment)
    parameters = experiment.search_space.tunable_parameters
    if measure is None:
        measure = _uniform([_values(parameter) for parameter in parameters.values()])
    metrics = [metrics] if isinstance(metrics, str) else metrics
    names = list(metrics or experiment.optimization_config.objective.metric_names)
    data = experiment.lookup_data(experiment.trial_indices_by_status[TrialStatus.COMPLETED]).df
    if missing := set(names) - set(data["metric_name"]):
        raise ValueError(f"No completed trial has a value of {', '.join(sorted(missing))}.")
    table = data.pivot(index=["trial_index", "arm_name"], columns="metric_name")
    table = table[table["mean"][names].notna().all(axis=1)]
    arms = [experiment.arms_by_name[name] for _, name in table.index]
    X = [{name: arm.parameters[name] for name in parameters} for arm in arms]
    Y, errors = (table[column][names].to_numpy(float) for column in ("mean", "sem"))
    Yvar = np.nan_to_num(errors) ** 2
    Y = dict(zip(names, Y.T))
    return integrate_data(X, Y, measure, Yvar if Yvar.any() else None, **inference)


def _values(parameter: Any) -> tuple[float, float] | Sequence[float]:
    """The ends of a real parameter as a tuple, and the values of any other."""
    if not parameter.is_numeric:
        raise ValueError(f"The parameter {parameter.name} is not a number, so it has no integral.")
    if not isinstance(parameter, RangeParameter):
        return list(parameter.values)
    if parameter.parameter_type is ParameterType.INT:
        return range(int(parameter.lower), int(parameter.upper) + 1)
    return parameter.lower, parameter.upper


def _uniform(parameters: Sequence[Sequence[float]]) -> Measure:
    """The uniform measure on what :func:`_values` gives for each parameter."""

    def factor(values: Sequence[float]) -> Measure:
        if isinstance(values, tuple):
            return Uniform(*values)
        if len(values) > _MOST_INTEGERS and values[-1] - values[0] + 1 == len(values):
            return Uniform(values[0] - 0.5, values[-1] + 0.5)
        return Empirical(list(values))

    if all(isinstance(values, tuple) for values in parameters):
        return Uniform(*zip(*parameters))
    return Product(*map(factor, parameters))


def register(acquisition: type[DesignAcquisition]) -> None:
    """Let Ax construct and store a criterion of your own. This package's are registered."""
    acqf_input_constructor(acquisition)(_inputs)
    register_acquisition_function(acquisition)


def _inputs(
    model: Any,
    bounds: Sequence[tuple[float, float]],
    X_pending: Tensor | None = None,
    target: Functional | MeasureLike | None = None,
    loss: Any = None,
    observe: Callable[[Tensor], Functional] | None = None,
    cost_model: Any = None,
    noise: Any = None,
    transform: Any = None,
    sampler: Any = None,
    c: Any = None,
    posterior_transform: Any = None,
    training_data: Any = None,
) -> dict[str, Any]:
    """A criterion's arguments. BoTorch passes on only those that are named here."""
    box = Uniform(*zip(*bounds))
    target = box if target is None else target
    data = next(iter(training_data.values())) if isinstance(training_data, dict) else training_data
    names = None if data is None else tuple(data.feature_names)
    if isinstance(target, Functional | list | tuple):
        target = as_functional(target).in_order(names)
    else:
        measure = as_measure(target)
        target = Integral(measure).in_order(names)
        atom: Any = next(target.terms()).atom
        draws = atom.at(atom.measure.sample(64, 0, "sobol")).X.cpu()
        if target.dim != box.dim or not ((box.lower <= draws) & (draws <= box.upper)).any(0).all():
            raise ValueError(
                f"The measure {measure} does not lie in the model's search space {list(bounds)}. "
                "It must be on the tunable parameters, by name or in their order, after Ax's "
                "transforms."
            )
        # Ax's model also holds the metrics of outcome constraints, which have no weight here.
        weights = getattr(posterior_transform, "weights", None)
        if weights is not None and not weights.all():
            model = model.subset_output(weights.nonzero().flatten().tolist())
    optional = {"loss": loss, "observe": observe, "cost_model": cost_model, "noise": noise}
    optional |= {"transform": transform, "sampler": sampler, "c": c}
    given = {name: value for name, value in optional.items() if value is not None}
    return {"model": model, "target": target, "X_pending": X_pending, **given}


class OnSearchSpace(Acquisition):
    """Gives the criterion its default measure, since bounds do not tell discrete inputs."""

    def __init__(self, *, search_space_digest: Any, **options: Any) -> None:
        choices, bounds = search_space_digest.discrete_choices, search_space_digest.bounds
        default = _uniform([choices.get(i, tuple(ends)) for i, ends in enumerate(bounds)])
        given = options.pop("botorch_acqf_options", None) or {}
        options["botorch_acqf_options"] = {"target": default} | given
        super().__init__(search_space_digest=search_space_digest, **options)


class OwnUnits(Transform):
    """Shows the model the data that :func:`integrate_experiment` reads.

    Those are the completed trials, with log-scale and logit-scale parameters as they are.
    """

    def transform_search_space(self, search_space: Any) -> Any:
        for parameter in search_space.parameters.values():
            if isinstance(parameter, RangeParameter):
                parameter.set_log_scale(False).set_logit_scale(False)
        return search_space

    def transform_experiment_data(self, experiment_data: Any) -> Any:
        statuses = self.adapter._experiment.trial_indices_by_status
        values, arms = (
            table[table.index.isin(statuses[TrialStatus.COMPLETED], level="trial_index")].copy()
            for table in (experiment_data.observation_data, experiment_data.arm_data)
        )
        if not values.empty and values["sem"].notna().any(axis=None):
            values["sem"] = values["sem"].fillna(0.0)
        return replace(experiment_data, observation_data=values, arm_data=arms)


for _kind in vars(acquisitions).values():
    _is_criterion = isinstance(_kind, type) and issubclass(_kind, DesignAcquisition)
    if _is_criterion and _kind not in (
        DesignAcquisition,
        acquisitions.qIntegratedKnowledgeGradient,
    ):
        register(_kind)
register_model(FunctionalGP)
register_transform(OwnUnits)
register_acquisition(OnSearchSpace)
