"""Answer questions about your documents with a model that does not fit in memory.

Only the names in `__all__` are public.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ragserve.errors import (
    BudgetError,
    BusyError,
    CancelledError,
    DeviceError,
    GeneratorError,
    KnowledgeBaseError,
    ModelError,
    RagserveError,
    UsageError,
)

if TYPE_CHECKING:
    from ragserve.pipeline import RagPipeline
    from ragserve.records import Answer, Extracted, IngestReport, Plan, Scope, Source

__version__ = "0.2.0"
__all__ = [
    "Answer",
    "BudgetError",
    "BusyError",
    "CancelledError",
    "DeviceError",
    "Extracted",
    "GeneratorError",
    "IngestReport",
    "KnowledgeBaseError",
    "ModelError",
    "Plan",
    "RagPipeline",
    "RagserveError",
    "Scope",
    "Source",
    "UsageError",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the engine runs without pydantic or FAISS, and a reader's process starts quickly.
    if name in __all__:
        return getattr(import_module("ragserve.pipeline" if name == "RagPipeline" else "ragserve.records"), name)
    raise AttributeError(f"module 'ragserve' has no attribute {name!r}")
