"""Every bound on a client that is not a setting. docs/http.md states them."""

from ragserve.units import KIB, MIB

JSON_BYTES = 1 * MIB
UPLOAD_BYTES = 256 * MIB
MESSAGE_CHARS = 100_000
HISTORY_MESSAGES = 200
RERANKED_TEXTS = 1000
JSON_DEPTH = 32
LEAST_LEASE_BYTES = 64 * KIB  # For the handler, the headers and a short response.
READ_AHEAD_BYTES = 16 * KIB

CONNECTIONS = 1024
"""Open at once, or twice `max_requests` if that is more."""

STALL_S = 30.0
"""How long a client may neither send the body it promised nor read what was sent to it."""

DRAIN_S = 120.0
"""How long requests in flight may go on after SIGTERM."""

HEARTBEAT_S = 15.0
RETRY_AFTER_S = 5
