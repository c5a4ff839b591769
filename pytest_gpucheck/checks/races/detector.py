"""Finds races in a sequence of events. It knows only numbers, and so serves real and simulated GPUs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence

from pytest_gpucheck.checks.races.blocks import Block, Extents, History
from pytest_gpucheck.checks.races.clocks import Clocks
from pytest_gpucheck.checks.races.race import Doubt, Race, RuleName, Wait
from pytest_gpucheck.device import events, footprints
from pytest_gpucheck.device.events import (
    ALLOCATE,
    ATOMIC,
    FREE,
    HOST,
    KIND,
    LAYOUT,
    POOL,
    READ_SOME,
    SITE,
    START,
    STREAM,
    SUBJECT,
    TICK,
    UNSEEN,
    UNSEEN_READ,
    UPDATE,
    WRITE,
    WRITE_SOME,
    Event,
    Layout,
    Row,
)
from pytest_gpucheck.device.footprints import Shape

MAX_VIEWS = 512  # Remembered per block and stream, for reads and for writes.
MAX_RACES = 100  # With different lines, per test.
_MAX_DOUBTS = 10
_SURROUNDINGS = 400
_TICK = operator.itemgetter(TICK)
_PARTLY, _UNSEEN = (READ_SOME, WRITE_SOME), (UNSEEN_READ, UNSEEN)
_CROWD = 4  # With more streams than this, a block gets an index, and its histories are pruned.
Cache = int | tuple[int, int]  # Who can get a freed block: its stream, and if it has one its MemPool.


class Detector:
    def __init__(self, layout_of: Callable[[int], Layout]) -> None:
        self.clocks = Clocks()
        self.races: dict[tuple[object, ...], Race] = {}
        self.doubts: dict[tuple[int, int], Doubt] = {}
        self.undecided: set[str] = set()
        self.blind_spots: set[int] = set()  # Each is an operator's number.
        self._shape = functools.lru_cache(maxsize=1 << 16)(lambda layout: Shape.of(layout_of(layout)))
        self._blocks: dict[int, Block] = {}
        self._last_freed: dict[Cache, tuple[Row, Row]] = {}
        self._kept_for: tuple[int, ...] = ()
        # By owner: the blocks freed while another stream may use them, the latest use per pair of lines.
        self._endangered: dict[Cache, dict[Row, tuple[Row, Row, tuple[int, ...]]]] = {}
        self._waits: dict[tuple[int, int | None], tuple[Row, Row | None]] = {}  # By waiter and source.
        self._recent: list[Row] = []
        self._new_races: list[Race] = []

    def feed(self, rows: Sequence[Row]) -> None:
        """`clocks.know_streams` must cover the streams in `rows`."""
        blocks, last_freed, endangered = self._blocks, self._last_freed, self._endangered
        # This loop is most of what checking costs, so the case of a block with one user makes no calls.
        for row in rows:
            kind, stream = row[KIND], row[STREAM]
            if kind <= WRITE_SOME:
                block = blocks.get(row[SUBJECT])
                if block is None:
                    block = blocks[row[SUBJECT]] = Block()
                writes = block.writes
                if (writes and (len(writes) > 1 or stream not in writes)) or block.extents:
                    self._check(row, block)
                elif kind >= WRITE:
                    reads, born = block.reads, block.born
                    if (reads and (len(reads) > 1 or stream not in reads)) or (
                        born and born[0][STREAM] != stream
                    ):
                        self._check(row, block)
                if stream == HOST:  # Done on return, so it precedes all that is queued later.
                    continue
                histories = writes if kind >= WRITE else block.reads
                history, view = histories.get(stream), row[:STREAM]
                if history is None:
                    histories[stream] = {view: row}
                else:
                    history.pop(view, None)
                    history[view] = row
                    if len(history) > MAX_VIEWS:
                        self._forget_oldest(block, history)
            elif kind == ALLOCATE:
                cache = (stream, row[POOL]) if row[POOL] else stream
                if endangered and cache in endangered:
                    self._check_reuse(row, cache)
                if cache in last_freed:
                    blocks[row[SUBJECT]] = Block(last_freed[cache])
            elif kind == FREE:
                self._free(row)
            elif kind <= events.FORGET_EVENT:
                self._order(row)
            elif kind == events.WITHDRAW:
                self._withdraw(row)
            elif kind == events.BLIND_SPOT:
                self.blind_spots.add(Event(*row).op)
        self._add_surroundings(rows)

    def layouts_in_use(self) -> Iterator[int]:
        """It first drops the accesses that the host has waited for, which can race with nothing."""
        self._shape.cache_clear()
        done = self.clocks.horizons(HOST)
        kept = [use for use, _ in self._last_freed.values()]
        kept += [use for uses in self._endangered.values() for use, _, _ in uses.values()]
        for block in self._blocks.values():
            block.drop(lambda row: row[TICK] <= done[row[STREAM]])
            kept += block.rows()
        pairs: list[Race | Doubt] = [*self.races.values(), *self.doubts.values()]
        for pair in pairs:
            kept += pair.earlier, pair.later
        return (row[LAYOUT] for row in kept)

    # Accesses

    def _check(self, row: Row, block: Block) -> None:
        stream, writes = row[STREAM], row[KIND] >= WRITE
        horizons = self.clocks.horizons(stream)
        latest: dict[int, Row] = {}  # One conflict per other stream: waiting for it settles the earlier ones.
        for histories in (block.writes, block.reads) if writes else (block.writes,):
            others = histories if len(histories) <= _CROWD else self._in_the_way(row, block, histories)
            for other, history in others.items():
                if other != stream and next(reversed(history.values()))[TICK] > horizons[other]:
                    earlier = self._latest_conflict(row, history, horizons[other])
                    if earlier and (other not in latest or latest[other][TICK] < earlier[TICK]):
                        latest[other] = earlier
        if latest:
            for earlier in latest.values():
                self._report("host-race" if stream == HOST else "stream-race", earlier, row)
        elif block.forgotten:
            self._check_forgotten(row, block.forgotten)
        if writes and block.born:
            use, free = block.born
            if use[TICK] > horizons[use[STREAM]] and use[STREAM] != stream and use[STREAM] not in latest:
                self._report("stream-race", use, row, free)
        if block.extents:
            block.extents[writes].add(stream, row[START], self._end(row))

    def _in_the_way(self, row: Row, block: Block, histories: dict[int, History]) -> dict[int, History]:
        if not block.extents:
            block.extents = Extents(), Extents()
            for extents, by_stream in zip(block.extents, (block.reads, block.writes), strict=True):
                for earlier in (earlier for history in by_stream.values() for earlier in history.values()):
                    extents.add(earlier[STREAM], earlier[START], self._end(earlier))
        near = block.extents[histories is block.writes].streams_in(row[START], self._end(row))
        for other in near:
            if other != row[STREAM] and other in histories and self._supersedes(row, histories[other]):
                del histories[other]
        return {other: histories[other] for other in near if other in histories}

    def _latest_conflict(self, row: Row, history: History, horizon: int) -> Row | None:
        for earlier in reversed(history.values()):
            if earlier[TICK] <= horizon:
                break
            if not self._may_share_a_byte(earlier, row):
                continue
            if self._surely_share_a_byte(earlier, row):
                return earlier
            self._doubt(earlier, row)
        return None

    def _footprint(self, row: Row) -> tuple[int, Shape]:
        return row[START], self._shape(row[LAYOUT])

    def _may_share_a_byte(self, first: Row, second: Row) -> bool:
        if first[KIND] == second[KIND] == ATOMIC:
            return False
        try:
            return footprints.overlap(*self._footprint(first), *self._footprint(second))
        except footprints.TooHard:
            self.undecided.add("two views on different streams have strides too intricate to compare")
            return False

    def _surely_share_a_byte(self, first: Row, second: Row) -> bool:
        """For two that may."""
        if first[KIND] in _UNSEEN or second[KIND] in _UNSEEN:
            return False
        part, other = (first, second) if first[KIND] in _PARTLY else (second, first)
        if part[KIND] not in _PARTLY:
            return True
        return other[KIND] not in _PARTLY and footprints.covers(
            *self._footprint(other), *self._footprint(part)
        )

    def _withdraw(self, notice: Row) -> None:
        def is_meant(row: Row) -> bool:
            is_same_user = row[SUBJECT] == notice[SUBJECT] and row[STREAM] == notice[STREAM]
            return row[KIND] in _UNSEEN and is_same_user and row[TICK] >= notice[START]

        if block := self._blocks.get(notice[SUBJECT]):
            block.drop(is_meant)
        self.doubts = {key: pair for key, pair in self.doubts.items() if not any(map(is_meant, pair))}

    def _supersedes(self, write: Row, history: History) -> bool:
        """Whatever races with `history` from now on races with `write` too."""
        if len(history) > 1 or write[KIND] not in (WRITE, UPDATE) or write[STREAM] == HOST:
            return False
        (earlier,) = history.values()
        return self._is_ordered(earlier, write[STREAM]) and footprints.covers(
            write[START], self._shape(write[LAYOUT]), earlier[START], self._shape(earlier[LAYOUT])
        )

    def _is_ordered(self, earlier: Row, stream: int) -> bool:
        return earlier[STREAM] == stream or earlier[TICK] <= self.clocks.horizons(stream)[earlier[STREAM]]

    def _forget_oldest(self, block: Block, history: History) -> None:
        row = history.pop(next(iter(history)))
        forgotten = block.forgotten = block.forgotten or {}
        key, start, end = (row[STREAM], row[KIND] >= WRITE), row[START], self._end(row)
        _, first, last = forgotten.get(key, (0, start, end))
        forgotten[key] = row[TICK], min(first, start), max(last, end)

    def _check_forgotten(self, row: Row, forgotten: dict[tuple[int, bool], tuple[int, int, int]]) -> None:
        for (other, wrote), (tick, start, end) in forgotten.items():
            unordered = other != row[STREAM] and tick > self.clocks.horizons(row[STREAM])[other]
            if unordered and (wrote or row[KIND] >= WRITE) and start < self._end(row) and row[START] < end:
                self.undecided.add(
                    f"a stream used over {MAX_VIEWS} views of a shared tensor between two waits"
                )

    def _end(self, row: Row) -> int:
        return row[START] + self._shape(row[LAYOUT]).span

    # The allocator

    def _free(self, row: Row) -> None:
        kept_for, self._kept_for = self._kept_for, ()
        block, owner = self._blocks.pop(row[SUBJECT], None), row[STREAM]
        if block is None or owner == HOST:
            return
        uses: list[Row] = []
        for histories in (block.writes, block.reads):
            for history in histories.values():
                use = next(reversed(history.values()))
                uses.append(use)
                if use[KIND] in _UNSEEN:  # It must not hide a use that is certain.
                    uses += [other for other in history.values() if other[KIND] not in _UNSEEN][-1:]
        if len(uses) > 1:
            uses.sort(key=_TICK)
            uses = list({(use[STREAM], use[KIND] in _UNSEEN): use for use in uses}.values())
        cache = (owner, row[POOL]) if row[POOL] else owner
        for use in uses:
            stream = use[STREAM]
            if stream == owner:
                last = self._last_freed.get(cache)
                if last is None or last[0][TICK] < use[TICK]:
                    self._last_freed[cache] = use, row
            # The allocator waits for all that a recorded stream has queued by now, its waits included.
            elif not any(self._is_ordered(use, waiter) for waiter in (owner, *kept_for)):
                endangered, lines = self._endangered.setdefault(cache, {}), (stream, row[SITE], use[SITE])
                if lines not in endangered or endangered[lines][0][TICK] < use[TICK]:
                    endangered[lines] = use, row, kept_for

    def _check_reuse(self, allocation: Row, cache: Cache) -> None:
        for use, free, kept_for in self._endangered.pop(cache).values():
            if not self._is_ordered(use, allocation[STREAM]):
                self._report("reuse-race", use, allocation, free, kept_for)

    # Waits

    def _order(self, row: Row) -> None:
        kind, record = row[KIND], self.clocks.apply(row)
        if record:
            self._waits[row[STREAM], record[STREAM]] = self._waits[row[STREAM], None] = row, record
        elif kind == events.SYNC_STREAM:
            self._waits[HOST, row[STREAM]] = self._waits[HOST, None] = row, None
        elif kind == events.SYNC_DEVICE:
            self._waits[HOST, None] = row, None
        elif kind == events.KEEP_FOR:
            self._kept_for += (row[STREAM],)

    # Results

    def _report(
        self,
        rule: RuleName,
        earlier: Row,
        later: Row,
        free: Row | None = None,
        kept_for: tuple[int, ...] = (),
    ) -> None:
        blamed = free if free and rule == "reuse-race" else later
        key = (rule, blamed[SITE], earlier[SITE])
        if earlier[KIND] in _UNSEEN or later[KIND] in _UNSEEN:
            self._doubt(earlier, blamed)
        elif key in self.races:
            self.races[key].count += 1
        elif len(self.races) < MAX_RACES:
            source, waiter = earlier[STREAM], later[STREAM]
            race = self.races[key] = Race(
                rule, Event(*earlier), Event(*later), Event(*free) if free else None, kept_for
            )
            race.stale_wait = self._last_wait(waiter, source)
            race.reversed_wait = self._last_wait(source, waiter, earlier[TICK])
            race.other_wait = self._last_wait(waiter, None, earlier[TICK])
            race.host_wait = self._last_wait(HOST, None, earlier[TICK])
            self._new_races.append(race)
        else:
            self.undecided.add(f"only the first {MAX_RACES} different races of a test are reported")

    def _doubt(self, earlier: Row, later: Row) -> None:
        key = earlier[SITE], later[SITE]
        if key not in self.doubts and len(self.doubts) < _MAX_DOUBTS:
            self.doubts[key] = Doubt(Event(*earlier), Event(*later))

    def _last_wait(self, waiter: int, source: int | None, after: int = 0) -> Wait | None:
        wait, record = self._waits.get((waiter, source), (None, None))
        return Wait(Event(*wait), Event(*record) if record else None) if wait and wait[TICK] > after else None

    def _add_surroundings(self, rows: Sequence[Row]) -> None:
        for race in self._new_races:
            end = rows.index(race.later) + 1
            before = [*self._recent, *rows[max(end - _SURROUNDINGS, 0) : end]]
            race.surroundings = [Event(*row) for row in before[-_SURROUNDINGS:]]
        self._new_races.clear()
        self._recent = [*self._recent, *rows[-_SURROUNDINGS:]][-_SURROUNDINGS:]
