"""Streaming feature selection: candidate columns in, decisions with their reasons out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from featurestream.client import Client as Client
    from featurestream.decisions import Decision as Decision
    from featurestream.errors import FeaturestreamError as FeaturestreamError
    from featurestream.errors import InputError as InputError
    from featurestream.estimators import OSFS as OSFS
    from featurestream.estimators import OSLGC as OSLGC
    from featurestream.estimators import SAOLA as SAOLA
    from featurestream.estimators import AlphaInvesting as AlphaInvesting
    from featurestream.estimators import ConInd as ConInd
    from featurestream.estimators import FastOSFS as FastOSFS
    from featurestream.estimators import Sieve as Sieve
    from featurestream.evaluation import evaluate as evaluate
    from featurestream.kafka.connection import Connection as Connection
    from featurestream.stream import Stream as Stream

# Imported on first use, so that `featurestream --help` loads neither Numba nor scikit-learn.
_MODULES_BY_EXPORT = {
    "AlphaInvesting": "estimators",
    "Client": "client",
    "ConInd": "estimators",
    "Connection": "kafka.connection",
    "Decision": "decisions",
    "FastOSFS": "estimators",
    "FeaturestreamError": "errors",
    "InputError": "errors",
    "OSFS": "estimators",
    "OSLGC": "estimators",
    "SAOLA": "estimators",
    "Sieve": "estimators",
    "Stream": "stream",
    "evaluate": "evaluation",
}

__all__ = list(_MODULES_BY_EXPORT)


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES_BY_EXPORT[name]}"), name)
