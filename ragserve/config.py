"""Settings. One set of names serves as flag, keyword, environment variable and key in the TOML file."""

import difflib
import logging
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from ragserve.errors import UsageError
from ragserve.paths import at_home
from ragserve.records import Quantization, ReasoningEffort, Sampling, Where
from ragserve.units import TIB, parse_size

log = logging.getLogger(__name__)

DEFAULT_EMBEDDER = "ibm-granite/granite-embedding-97m-multilingual-r2"
ENVIRONMENT_PREFIX = "RAGSERVE_"
MAX_TOP_K = 100
MAX_TOKENS = 32_768
_MOST_GLOBS = 256
# Kubernetes describes each service in variables such as RAGSERVE_SERVICE_HOST and RAGSERVE_PORT=tcp://10.0.0.1:80.
_SERVICE_LINK = re.compile(r"_SERVICE_(?:HOST|PORT)|_PORT_\d+_|_PORT=\w+://")
_REASONING_TOKENS = {"none": 1024, "minimal": 1024, "low": 1024, "medium": 4096, "high": 16_384, "xhigh": MAX_TOKENS}


def _checked_size(size: str | int) -> str | int:
    parse_size(size, total_bytes=TIB)
    return size


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _split_commas(value: object) -> object:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _checked_keep(value: Any) -> Any:
    if value == "auto":
        return value
    try:
        if not isinstance(value, bool) and 0 < float(value) <= 1:
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError("give auto, or a share above 0 and at most 1, such as 0.25")


def _checked_encoding(name: str) -> str:
    try:
        b"text".decode("utf-8" if name == "auto" else name, "replace")
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is not known; use a name such as cp1252, or auto") from None
    return name


def _checked_key(key: SecretStr) -> SecretStr:
    text = key.get_secret_value().strip()
    if not text or any(char < " " or char == "\x7f" for char in text):
        raise ValueError("give one line of text, with no control characters")
    return key


def _checked_globs(value: Any) -> Any:
    """An empty list is refused, since its sender may mean either nothing or everything."""
    globs = list(value) if isinstance(value, list | tuple) else [value]
    if value is None or globs == [""]:
        return value and ""
    if not 0 < len(globs) <= _MOST_GLOBS or not all(isinstance(g, str) and 0 < len(g) <= 4096 for g in globs):
        raise ValueError(
            f"give a glob of up to 4,096 characters, such as hr/*, or a list of 1 to {_MOST_GLOBS} of them"
        )
    return globs[0] if len(globs) == 1 else tuple(globs)


Globs = Annotated[Where, BeforeValidator(_checked_globs)]
Size = Annotated[str | int, AfterValidator(_checked_size)]
StopString = Annotated[str, Field(min_length=1, max_length=1000)]


class QuestionSettings(BaseModel):
    """The settings that each question may override."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    top_k: int = Field(
        5,
        ge=1,
        le=MAX_TOP_K,
        description="Passages retrieved; unless it is given, a question gets more where it needs them",
    )
    keep: Annotated[Literal["auto"] | Annotated[float, Field(gt=0, le=1)], BeforeValidator(_checked_keep)] = Field(
        "auto", description="Share of context tokens kept; 1 turns compression off, auto keeps what is needed"
    )
    where: Globs = Field(None, description="Search only sources whose path matches this glob, or any of several")
    max_tokens: int = Field(256, ge=1, le=MAX_TOKENS, description="Longest answer, in tokens")
    temperature: float = Field(0.0, ge=0, le=2, description="0 always takes the likeliest token")
    top_p: float = Field(1.0, gt=0, le=1, description="Sample from the likeliest tokens that sum to this probability")
    min_p: float = Field(0.0, ge=0, le=1, description="Leave out tokens below this share of the likeliest one's chance")
    presence_penalty: float = Field(0.0, ge=-2, le=2, description="Taken once from each token that the answer has used")
    frequency_penalty: float = Field(0.0, ge=-2, le=2, description="Taken from a token for each use in the answer")
    repetition_penalty: float = Field(
        1.0,
        ge=0.01,
        le=10,
        description="Divides the scores of tokens in the prompt or the answer, so it hinders quoting",
    )
    reasoning_effort: ReasoningEffort = Field(
        "none", description="How long a thinking model reasons first: none, minimal, low, medium, high or xhigh"
    )
    seed: int | None = Field(None, ge=-(2**63), lt=2**63, description="Makes sampling repeatable")
    stop: Annotated[tuple[StopString, ...], BeforeValidator(_as_list)] = Field(
        (), max_length=16, description="Strings that end the answer"
    )

    @property
    def reasoning_tokens(self) -> int:
        """A `max_tokens` that is given covers reasoning too, as OpenAI's does. The default is for the answer alone."""
        return 0 if "max_tokens" in self.model_fields_set else _REASONING_TOKENS[self.reasoning_effort]

    @property
    def reply_tokens(self) -> int:
        """The room to leave in the window for what the model writes."""
        return self.max_tokens + (0 if self.reasoning_effort == "none" else self.reasoning_tokens)

    @property
    def sampling(self) -> Sampling:
        return Sampling(**{field.name: getattr(self, field.name) for field in fields(Sampling) if not field.kw_only})

    def for_question(self, overrides: Mapping[str, Any]) -> "QuestionSettings":
        """These settings with `overrides` applied. An override of None leaves its setting as it is."""
        own = {name: getattr(self, name) for name in self.model_fields_set & QuestionSettings.model_fields.keys()}
        return validated(QuestionSettings, own | _given(overrides))


class Grant(BaseModel):
    """Whom a key stands for, and what it opens."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str = Field(min_length=1)
    folders: Annotated[tuple[Annotated[str, Field(pattern=r"\S")], ...], BeforeValidator(_as_list)]
    write: bool = False


class KeySettings(Grant):
    """One `[[keys]]` table."""

    key: Annotated[SecretStr, AfterValidator(_checked_key)]


class Settings(QuestionSettings):
    index: Path = Field(Path(".ragserve"), description="The index folder")
    model: str = Field(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct:int8",
        min_length=1,
        description="The generator: a GGUF file, owner/repo:Q4_K_M, ollama:NAME, a Hub name or a local folder",
    )
    embedder: str | None = Field(
        None, min_length=1, description=f"The embedding model: the index's own, or {DEFAULT_EMBEDDER} for a new index"
    )
    exclude: Annotated[tuple[str, ...] | None, BeforeValidator(_as_list)] = Field(
        None, description="Patterns of files to leave out, as in a .gitignore; each folder's are remembered"
    )
    encoding: Annotated[str, AfterValidator(_checked_encoding)] | None = Field(
        None, description="The encoding of text files that are not Unicode, such as cp1250, or auto; also remembered"
    )
    scorer: str = Field(
        "cross-encoder/ms-marco-MiniLM-L6-v2", min_length=1, description="The model that scores passages and sentences"
    )
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="auto, cpu, cuda or cuda:N")
    kernels: Literal["auto", "avx512", "avx2", "portable", "reference"] = Field(
        "auto", description="auto, or force the CPU's avx512, avx2 or portable kernels, or plain torch with reference"
    )
    gpu_memory: Size | None = Field(
        None, description="Ceiling on the process's GPU memory, such as 8GiB or 50%; by default most of what is free"
    )
    ram: Size | None = Field(
        None, description="Ceiling on the process's RAM, such as 16GiB or 50%; by default most of what is free"
    )
    max_context: int = Field(8192, ge=64, description="Tokens in one request, capped by the model")
    system_prompt: str | None = Field(None, description="Replaces the built-in instructions")
    quantize: Quantization | None = Field(None, description="Convert 16-bit weights to int8 (Q8_0) or int4 (Q4_0)")
    kv_bits: int = Field(16, ge=8, le=16, multiple_of=8, description="16, or 8 for a KV cache of about half the size")
    draft_model: str | None = Field(
        None, min_length=1, description="A small model with the same vocabulary, which guesses tokens for the generator"
    )
    generator_url: str | None = Field(
        None, pattern=r"^https?://\S+$", description="Generate on this OpenAI-compatible server, such as http://host/v1"
    )
    generator_key: SecretStr | None = Field(None, description="Bearer key for generator_url")

    docs: Annotated[tuple[str, ...], BeforeValidator(_as_list)] = Field(
        (), description="Files and folders that the server ingests first"
    )
    watch: bool = Field(False, description="Follow docs, or else all that the index remembers")
    host: str = Field("127.0.0.1", description="The address that the server listens on")
    port: int = Field(8000, ge=0, le=65_535, description="The port that the server listens on")
    api_key: Annotated[SecretStr, AfterValidator(_checked_key)] | None = Field(
        None, description="Bearer key that clients must send"
    )
    keys: tuple[KeySettings, ...] = Field((), description="Keys that open only some folders: `[[keys]]` in the file")
    keys_file: Path | None = Field(
        None, description="Where `ragserve key` keeps its hashes; by default the index folder's path with .keys added"
    )
    allow_no_key: bool = Field(False, description="Listen beyond loopback without an api_key")
    allowed_hosts: Annotated[tuple[str, ...], BeforeValidator(_split_commas)] = Field(
        (), description="Further names to accept in Host and Origin headers, separated by commas"
    )
    public_url: str | None = Field(
        None, pattern=r"^https?://[^\s<>()?#]+$", description="The server's address in browsers, for links to sources"
    )
    question_log: Path | None = Field(
        None, description="Append who asked what, and the sources, to this JSON Lines file"
    )
    read_only: bool = Field(False, description="Refuse uploads and removals over HTTP")
    max_requests: int = Field(128, ge=1, description="Requests in flight before the server answers 429")

    profile: dict[str, Any] | None = Field(None, description="The table that `ragserve profile` writes")

    @field_validator("index", "keys_file", "question_log")
    @classmethod
    def _at_home(cls, path: Path | None) -> Path | None:
        return path and at_home(path)

    @field_validator("keys")
    @classmethod
    def _distinct(cls, keys: tuple[KeySettings, ...], info: ValidationInfo) -> tuple[KeySettings, ...]:
        owners = {main.get_secret_value().strip(): "api_key"} if (main := info.data.get("api_key")) else {}
        for each in keys:
            if owner := owners.get(secret := each.key.get_secret_value().strip()):
                raise ValueError(f"{each.name} has the same key as {owner}; give each its own")
            if each.name in owners.values():
                raise ValueError(f"two keys are called {each.name}; give each its own name")
            owners[secret] = each.name
        return keys

    @property
    def keys_path(self) -> Path:
        """Not inside the index's folder: deleting a damaged index must not leave the server open."""
        return Path(self.keys_file or f"{self.index.resolve()}.keys").resolve()

    @property
    def needs_key(self) -> bool:
        """A file of keys locks the server even while it is empty."""
        return bool(self.api_key or self.keys or self.keys_file) or os.path.lexists(self.keys_path)

    @classmethod
    def load(cls, config: str | Path | None = None, **given: Any) -> Self:
        """Keywords win, then the environment, then the file. A keyword of None counts as not given."""
        from_file = read_toml(Path(config)) if config is not None else {}
        _refuse_unknown(from_file, cls, f" in {config}")
        return validated(cls, from_file | _from_environment() | _given(given))


Model = TypeVar("Model", bound=BaseModel)


def validated(model: type[Model], values: Mapping[str, Any]) -> Model:
    """Builds `model`, or raises a `UsageError` that names each bad value."""
    _refuse_unknown(values, model, "")
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            name = ".".join(map(str, problem["loc"]))
            field = model.model_fields.get(name)
            misspelt = field is not None and problem["type"] == "string_pattern_mismatch"
            reason = (
                f"{problem['input']!r} is not valid ({field.description})" if field and misspelt else problem["msg"]
            )
            problems.append(f"{name}: {reason.removeprefix('Value error, ')}")
        raise UsageError("; ".join(problems)) from None


def read_toml(path: Path, parse: Callable[[str], dict[str, Any]] = tomllib.loads) -> dict[str, Any]:
    try:
        raw = at_home(path).read_bytes()
        return parse(raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error


def suggestion(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def _from_environment() -> dict[str, str]:
    """Other programs set variables too, so only a name that looks like a slip is refused."""
    values = {}
    for variable, value in os.environ.items():
        name = variable.removeprefix(ENVIRONMENT_PREFIX).lower()
        if not variable.startswith(ENVIRONMENT_PREFIX) or not value or _SERVICE_LINK.search(f"{variable}={value}"):
            continue
        if name in Settings.model_fields or difflib.get_close_matches(name, Settings.model_fields, cutoff=0.8):
            values[name] = value
        else:
            log.warning("%s is not a setting, and is ignored%s", variable, suggestion(name, Settings.model_fields))
    _refuse_unknown(values, Settings, f" among the {ENVIRONMENT_PREFIX} environment variables")
    return values


def _refuse_unknown(names: Iterable[str], model: type[BaseModel], place: str) -> None:
    for name in names:
        if name not in model.model_fields:
            hint = suggestion(name, model.model_fields) or f"; the settings are {', '.join(model.model_fields)}"
            raise UsageError(f"unknown setting {name!r}{place}{hint}")


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
