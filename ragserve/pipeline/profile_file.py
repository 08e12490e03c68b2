"""The `profile` table of a settings file: what was measured, on what, and the choices made from it."""

import logging
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field, fields
from typing import Any, Self

from pydantic import ConfigDict, TypeAdapter, ValidationError

from ragserve.config import Settings
from ragserve.errors import UsageError
from ragserve.placement.costs import Machine, RetrievalCosts
from ragserve.placement.layout import Tuning
from ragserve.records import IndexShape

log = logging.getLogger(__name__)

FORMAT = 2
_INDEX_DRIFT = 2.0
_RETIRED_TUNING = ("pass_tokens", "slots", "prefetch", "prefix_cache", "concurrent_stages")  # In released files.
_MACHINE_KEYS = {rate.name: rate.name.removesuffix("_per_s") for rate in fields(Machine)}


@dataclass(frozen=True)
class Setup:
    """What a profile was measured on."""

    device: str
    model: str
    weights: str
    index: str
    index_bytes: int

    @classmethod
    def of(cls, settings: Settings, device: str, index: IndexShape) -> Self:
        folder = str(settings.index.resolve())
        return cls(device, settings.model, settings.quantize or "as stored", folder, index.size_bytes)

    def differences(self, now: "Setup") -> list[str]:
        names = [part.name for part in fields(self) if part.name != "index_bytes"]
        changed = [name for name in names if getattr(self, name) != getattr(now, name)]
        smaller, larger = sorted((self.index_bytes, now.index_bytes))
        changed += ["index_bytes"] if larger > _INDEX_DRIFT * smaller else []
        return [f"{name} {getattr(self, name)}, not {getattr(now, name)}" for name in changed]


@dataclass(frozen=True)
class Profile:
    """A table written by hand may hold `tuning` alone."""

    __pydantic_config__ = ConfigDict(
        extra="forbid", allow_inf_nan=False, alias_generator=lambda name: _MACHINE_KEYS.get(name, name)
    )

    format: int = FORMAT
    subject: Setup | None = None
    machine: Machine | None = None
    retrieval: RetrievalCosts | None = None
    tuning: Tuning = field(default_factory=Tuning)

    def table(self) -> dict[str, Any]:
        return dict(TypeAdapter(Profile).dump_python(self, exclude_none=True, by_alias=True))

    def if_made_for(self, subject: Setup) -> "Profile":
        """This profile, or with a warning an empty one if it was made for something else."""
        if self.subject is not None and (differences := "; ".join(self.subject.differences(subject))):
            log.warning("Ignoring the profile, which was made for %s; run ragserve profile again", differences)
            return Profile()
        return self


def read_profile(table: Mapping[str, Any] | None) -> Profile:
    if table is None:
        return Profile()
    if table.get("format", FORMAT) not in range(1, FORMAT + 1):
        raise UsageError(
            f"the profile has format {table['format']!r}, and this ragserve reads formats 1 to {FORMAT}; "
            "upgrade ragserve, or run ragserve profile again"
        )
    if isinstance(tuning := table.get("tuning"), dict):
        if unused := [name for name in _RETIRED_TUNING if tuning.get(name, True) is not True]:
            log.warning("The profile sets %s, which ragserve now chooses itself", " and ".join(unused))
        table = {**table, "tuning": {name: value for name, value in tuning.items() if name not in _RETIRED_TUNING}}
    try:
        profile = TypeAdapter(Profile).validate_python(table)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, ("profile", *problem["loc"])))
        raise UsageError(f"{place}: {problem['msg']}; correct it, or run ragserve profile again") from None
    parts = [part for part in (profile.machine, profile.retrieval, profile.tuning) if part is not None]
    if any(type(value) in (int, float) and value <= 0 for part in parts for value in astuple(part)):
        raise UsageError("the profile's rates and sizes must be above 0; correct it, or run ragserve profile again")
    return profile
