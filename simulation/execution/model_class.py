"""Validation and stepping of a user's `StrategicModel` subclass in runs and sweeps."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from fairveil.mechanisms.errors import InputError
from fairveil.simulation.model import StrategicModel

ModelFactory = Callable[..., StrategicModel]  # a subclass, or a `functools.partial` of one


def validate_model(model: Any) -> ModelFactory | None:
    """Return the `model` argument of a run, or None if it selects the built-in model.

    Raise `InputError` unless `model` is None, a subclass of `StrategicModel` that a job can
    construct, or a `partial` of one that binds only parameters which the subclass adds.
    """
    if model is None:
        return None
    model_class = get_model_class(model)
    if not (isinstance(model_class, type) and issubclass(model_class, StrategicModel)):
        is_class = isinstance(model_class, type)
        description = (
            f"the class {model_class.__name__}"
            if is_class
            else f"an instance of {type(model_class).__name__}"
        )
        is_scorer = any(hasattr(model_class, name) for name in ("fit", "predict"))
        raise InputError(
            f"give a subclass of StrategicModel or a functools.partial of one, not {description}.",
            key="model",
            hint="Give a classifier as decision_maker.scorer." if is_scorer else "",
        )
    if isinstance(model, partial):
        _check_bound_arguments(model, model_class)
    try:
        inspect.signature(model).bind(None, regime=None, backend=None)
    except TypeError as error:
        raise InputError(
            f"cannot call {model_class.__name__}(scenario, regime=..., backend=...): {error}.",
            key="model",
            hint="Pass *args and **kwargs on to StrategicModel, and bind your own parameters with "
            "functools.partial.",
        ) from None
    return None if model_class is StrategicModel else model


def get_model_class(model: Any) -> Any:
    """Return the callable that `model` wraps if it is a `partial`, or else `model`."""
    return get_model_class(model.func) if isinstance(model, partial) else model


def format_model_name(model: ModelFactory) -> str:
    """Return the class name of `model`, with any keywords that a `partial` binds.

    Only numbers, text and None are spelt out, since other values may hold the user's data.
    """
    keywords = ", ".join(
        f"{name}={repr(value) if isinstance(value, int | float | str | None) else '...'}"
        for name, value in (model.keywords if isinstance(model, partial) else {}).items()
    )
    return get_model_class(model).__name__ + f"({keywords})" * bool(keywords)


def step_model(model: StrategicModel) -> None:
    """Simulate one round. Raise `InputError` if a subclass does not record exactly one."""
    if type(model) is StrategicModel:
        StrategicModel.step(model)  # Mesa's event schedule would take a fifth of a small round
        return
    round_number = len(model.history)
    model.step()  # through Mesa, since a subclass may read `steps` or schedule events
    if len(model.history) != round_number + 1:
        raise InputError(
            f"{type(model).__name__}.step must simulate exactly one round.",
            key="model",
            hint="Call super().step() once.",
        )
    if model.running != (round_number < model.settings.rounds):
        raise InputError(
            f"{type(model).__name__} changed `running` in round {round_number}, but a run compares "
            f"the regimes over all {model.settings.rounds} rounds.",
            key="model",
            hint="Set 'rounds' instead.",
        )


def _check_bound_arguments(model: partial[Any], model_class: type) -> None:
    """Reject arguments that `StrategicModel` would receive, since a job ignores or sets those."""
    added_parameters = {
        name
        for base in model_class.__mro__
        if base not in StrategicModel.__mro__
        for name in inspect.signature(base).parameters
    } - set(inspect.signature(StrategicModel).parameters)
    if model.args:
        raise InputError(
            "the partial has positional arguments.", key="model", hint="Bind them by keyword."
        )
    for name in model.keywords:
        if name not in added_parameters:
            raise InputError(
                f"{name!r} is not a parameter that {model_class.__name__} adds to StrategicModel.",
                key="model",
                hint="Name it in __init__, or pass it to the run if it is a scenario key.",
            )
