"""Answer questions about your documents with a model that does not fit in memory.

Only the names in `__all__` are public.
"""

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
from ragserve.records import Answer, Extracted, IngestReport, Plan, Scope, Source

if TYPE_CHECKING:
    from ragserve.pipeline import RagPipeline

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
    # Imported on first use, so that the engine runs without pydantic or FAISS.
    if name == "RagPipeline":
        from ragserve.pipeline import RagPipeline

        return RagPipeline
    raise AttributeError(f"module 'ragserve' has no attribute {name!r}")
