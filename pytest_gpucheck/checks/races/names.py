"""The user's words for the numbers in events."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from pytest_gpucheck.api.findings import Location
from pytest_gpucheck.api.sources import Sources
from pytest_gpucheck.checks.races.variables import Variables
from pytest_gpucheck.device.events import ENGINE_THREAD, HOST, WRITE, Event

if TYPE_CHECKING:
    from pytest_gpucheck.device.tap.tap import Tap


def verb(access: Event) -> str:
    return "write" if access.kind >= WRITE else "read"


class Names:
    def __init__(
        self, tap: Tap, sources: Sources, used: Collection[int], since: int, simulated: bool
    ) -> None:
        self.tap = tap
        self._sources = sources
        self.simulated = simulated
        self.variables = Variables(sources.root)
        self.streams = {stream: tap.stream(stream) for stream in range(1, tap.stream_count())}
        # Numbered within the test, so that a report does not depend on which tests ran before.
        self._numbered = sorted(
            (s for s, info in self.streams.items() if info.handle and (s in used or info.created > since)),
            key=lambda s: self.streams[s].created or float("inf"),
        )
        self._one_device = all(self.streams[stream].device == 0 for stream in used if stream != HOST)

    def stack(self, site: int) -> tuple[Location, ...]:
        return tuple(dict.fromkeys(self.tap.stack(site, self._sources)))  # Nested wrappers repeat a line.

    def line(self, site: int) -> Location | None:
        return next(iter(self.stack(site)), None)

    def where(self, site: int) -> str:
        return str(self.line(site) or "code outside Python")

    def stream(self, stream: int) -> str:
        if stream == HOST:
            return "the host"
        info = self.streams[stream]
        if not info.handle:
            plain = self._one_device and info.device == 0
            return "the default stream" + ("" if plain else f" of cuda:{info.device}")
        if stream not in self._numbered:
            self._numbered.append(stream)
        return f"stream {self._numbered.index(stream) + 1}"

    def stream_in_full(self, stream: int) -> str:
        if stream == HOST or not self.streams[stream].handle:
            return self.stream(stream)
        made = self.line(self.streams[stream].site)
        return f"{self.stream(stream)} ({f'created at {made}' if made else 'internal to torch'})"

    def variable(self, access: Event, at: Location) -> str:
        """The user's name for the access's stream that would work at that line, or ""."""
        info, candidates = self.streams[access.stream], []
        if made := self.line(info.site) if info.handle else None:
            siblings = sorted(one.created for one in self.streams.values() if self.line(one.site) == made)
            candidates.append(
                (self.variables.assigned(made, siblings.index(info.created), len(siblings)), made)
            )
        # Of the blocks around the access, only the innermost names its stream.
        entered = ((self.variables.entered(frame), frame) for frame in self.stack(access.site)[:1])
        if info.handle and info.created and access.thread != ENGINE_THREAD:
            candidates += entered
        return next(
            (name for name, home in candidates if name and self.variables.is_visible(name, home, at)), ""
        )

    def expression(self, access: Event, at: Location, *, is_current: bool = False) -> str:
        """Python for the access's stream that would work at that line, or a placeholder."""
        stream, info = access.stream, self.streams[access.stream]
        if name := self.variable(access, at):
            return name
        device = "" if self._one_device and info.device == 0 else info.device
        if is_current:
            return f"torch.cuda.current_stream({device})"
        return f"<{self.stream(stream)}>" if info.handle else f"torch.cuda.default_stream({device})"

    def operator(self, access: Event) -> str:
        name = self.tap.operator(access.op).name
        return "tolist()" if name == "aten::resolve_neg" else name

    def arguments(self, access: Event) -> list[str]:
        return self.tap.operator(access.op).arguments_of(access)

    def access(self, access: Event) -> str:
        """What follows "Read" or "Write"."""
        names = self.arguments(access)
        role = f" (argument{'s' * (len(names) > 1)} {' and '.join(names)})" if names else ""
        role = role if access.arguments else " (its result)"
        thread = {0: "", ENGINE_THREAD: ", in backward"}.get(access.thread, ", from another thread")
        return f"by {self.operator(access)}{role} on {self.stream_in_full(access.stream)}{thread}"

    def tensor(self, access: Event) -> str:
        return self.tap.layout(access.layout).in_words(self.simulated)
