"""How much RAM is set aside for each use. docs/memory.md states these figures."""

from ragserve.memory.account import Use
from ragserve.units import KIB, MIB

SLACK_BYTES = 64 * MIB
"""What no lease covers: compiled kernels, and the libraries' own growth."""
INGEST_BYTES = 32 * MIB
READERS_BYTES = 64 * MIB

_ORDINARY_REQUEST_BYTES = 256 * KIB
_ORDINARY_ANSWER_BYTES = 128 * KIB
_USUAL_REQUESTS = 128
_SEARCH_BYTES = 1 * MIB
_TOKENISING_BYTES = 300
_SEQUENCE_TOKEN_BYTES = 200


def retrieving_bytes(context_tokens: int) -> int:
    """What one question may take while its passages are found and scored, and its prompt is written."""
    return _SEARCH_BYTES + context_tokens * _TOKENISING_BYTES + generating_bytes(context_tokens)


def generating_bytes(tokens: int) -> int:
    """What it keeps until its answer ends, besides the KV pages, which the plan counts."""
    return tokens * _SEQUENCE_TOKEN_BYTES


def shares_for(max_requests: int = _USUAL_REQUESTS, context_tokens: int = 8192) -> dict[Use, int]:
    """Room for `max_requests` ordinary requests, and for retrieval to go on beside them."""
    requests = max(max_requests, _USUAL_REQUESTS)
    return {
        "requests": requests * _ORDINARY_REQUEST_BYTES,
        "answering": requests * _ORDINARY_ANSWER_BYTES + 3 * retrieving_bytes(context_tokens),
        "ingest": INGEST_BYTES,
        "readers": READERS_BYTES,
    }


def headroom_bytes(max_requests: int, context_tokens: int) -> int:
    """All that the plan must leave free."""
    return SLACK_BYTES + sum(shares_for(max_requests, context_tokens).values())
