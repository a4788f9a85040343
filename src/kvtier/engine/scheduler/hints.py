"""What a caller asks of the cache, in a request's `kv_transfer_params` or `kv_hints`."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

MOST_SECONDS = 3600.0
_MOST_ACTIONS = 64
_NOT_OPT_OUTS = {"kvtier", "kvtier_handoff", "kvtier_errors"}
_MOST_PROBLEM_CHARACTERS = 200

_LeaseId = Annotated[str, Meta(min_length=1, max_length=256)]
_Tokens = Annotated[int, Meta(ge=0)]


class Release(Struct, forbid_unknown_fields=True):
    lease_id: _LeaseId


class Retain(Struct, forbid_unknown_fields=True):
    lease_id: _LeaseId
    ttl_s: Annotated[float, Meta(gt=0)] | None = None

    @property
    def seconds(self) -> float:
        """The default and the bound are vLLM's."""
        return min(self.ttl_s or 300.0, MOST_SECONDS)


class Warm(Struct, forbid_unknown_fields=True):
    lease_id: _LeaseId
    delay_s: Annotated[float, Meta(ge=0, le=MOST_SECONDS)] = 0.0


class _Action(Struct):
    action_type: str
    action_version: str = "1"
    payload: dict[str, Any] = {}


class _Envelope(Struct):
    actions: Annotated[list[_Action], Meta(max_length=_MOST_ACTIONS)]
    protocol_version: Literal["0.1"] = "0.1"


Action = Release | Retain | Warm
_SHORT_NAMES: dict[str, type[Action]] = {"release": Release, "retain": Retain, "warm": Warm}
_TYPES: dict[str, type[Action]] = {
    "cpu.release": Release,
    "cpu.retain": Retain,
    "kvtier.warm": Warm,
}


@dataclass
class Hints:
    """No hint fails a request. What cannot be read is a problem, which the caller is told of."""

    store_tokens: int = sys.maxsize  # only so many of its first tokens may be stored
    actions: list[Action] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def read_params(self, params: Mapping[str, Any]) -> None:
        if self._read_opt_out(params, "lmcache.skip_save", bool):
            self.store_tokens = 0
        most = self._read_opt_out(params, "max_offload_tokens", _Tokens)
        if most is not None:
            self.store_tokens = min(self.store_tokens, most)
        if isinstance(params.get("lmcache"), dict):
            self.read_params({"lmcache.skip_save": params["lmcache"].get("skip_save")})
        self.read_flat(params)
        self.read_envelope(params.get("kv_hints"))
        if params.get("kvtier") is not None:
            self._read_ours(params["kvtier"])

    def read_flat(self, params: Mapping[str, Any]) -> None:
        """Any other name that begins with ours may be a misspelt opt-out."""
        for name in params.keys() - _NOT_OPT_OUTS:
            if str(name).lower() in ("kvtier_store", "kvtier.store"):
                self._read_store(params, name)
            elif str(name).lower().startswith("kvtier"):
                self._note(f"{name[:40]!r} is unknown, unlike kvtier_store")
                self._store_nothing()

    def read_envelope(self, given: object) -> None:
        if given is None:
            return
        envelope = self._read("kv_hints", given, _Envelope)
        if envelope is None:
            return
        for action in envelope.actions:
            name = action.action_type
            if name in _TYPES and action.action_version.partition(".")[0] == "1":
                self._read_action(name, action.payload, _TYPES[name])
            elif name.startswith(("cpu.", "kvtier.")):  # the others are for other systems
                self._note(f"kv_hints: kvtier has version 1 of {', '.join(_TYPES)}, and no others")

    def _read_ours(self, ours: object) -> None:
        if not isinstance(ours, dict) or ours.keys() - {"store", *_SHORT_NAMES}:
            self._note("kvtier: give an object with only store, retain, release or warm")
            self._store_nothing()
        if isinstance(ours, dict):
            self._read_store(ours, "store")
            for name, kind in _SHORT_NAMES.items():
                if ours.get(name) is not None:
                    self._read_action(f"kvtier.{name}", ours[name], kind)

    def _read_store(self, params: Mapping[str, Any], name: str) -> None:
        if self._read_opt_out(params, name, bool) is False:
            self.store_tokens = 0

    def _read_opt_out(self, params: Mapping[str, Any], name: str, kind: Any) -> Any:
        """None if it is not given, or cannot be read."""
        if params.get(name) is None:
            return None
        value = self._read(name, params[name], kind)
        if value is None:
            self._store_nothing()
        return value

    def _read_action(self, name: str, payload: object, kind: type[Action]) -> None:
        if isinstance(payload, str):
            payload = {"lease_id": payload}
        action = self._read(name, payload, kind)
        if action is None:
            return
        if action.lease_id.isprintable():
            self.actions.append(action)
        else:
            self._note(f"{name}: the lease_id has characters that do not print")

    def _read(self, name: str, value: object, kind: Any) -> Any:
        try:
            return msgspec.convert(value, kind, strict=False, from_attributes=True)
        except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
            self._note(f"{name}: {error}")
            return None

    def _store_nothing(self) -> None:
        """The latest problem may have been meant as an opt-out."""
        self.problems[-1] += ". So nothing of this request is stored"
        self.store_tokens = 0

    def _note(self, problem: str) -> None:
        self.problems.append(problem[:_MOST_PROBLEM_CHARACTERS])
