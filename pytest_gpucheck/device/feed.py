"""Hands the device's events to the checks that subscribe. Imports no torch until one does."""

from __future__ import annotations

import contextlib
import importlib
import pkgutil
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from pytest_gpucheck.api.check import CannotStart, Check, describe_fault
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.instrument import versions

if TYPE_CHECKING:
    from pytest_gpucheck.device.tap.tap import Tap

T = TypeVar("T")
Method = Callable[..., object]  # One of `Observer`'s, such as `Observer.rows`.
_HOOKS = "pytest_gpucheck.device.hooks"


class Subscription(contextlib.ExitStack):
    """The engine closes it when its check stops."""

    def __init__(self, check: Check, observer: Observer, tap: Tap) -> None:
        super().__init__()
        self.check, self.observer, self.tap = check, observer, tap
        own = type(observer)
        methods = {name: value for name, value in vars(Observer).items() if callable(value)}
        self.wanted = {method for name, method in methods.items() if getattr(own, name) is not method}
        self.is_broken = False

    def deliver(self, method: Method, *arguments: Any) -> None:
        if not self.is_broken:
            try:
                getattr(self.observer, method.__name__)(*arguments)
            except Exception as error:
                self.fail(error)

    def fail(self, error: Exception) -> None:
        """After one lost event, such as a wait, all that the check reported would be in doubt."""
        self.is_broken = True
        self.check.run.not_checked(self.check, describe_fault(self.check.name, error))


class Feed:
    tap: Tap  # From the first subscription on.

    def __init__(self) -> None:
        self.listening: tuple[Subscription, ...] = ()  # Those whose check watches the running test.
        self.simulated = False
        self._subscriptions: list[Subscription] = []
        self._hooks: set[str] = set()
        self._installed = contextlib.ExitStack()
        self._lasting_problems: list[str] = []  # No test after one of these counts as checked.
        self._needs_self_test = False

    def subscribe(self, check: Check, observer: Observer) -> Subscription:
        """Raises CannotStart. The device must have been chosen."""
        from pytest_gpucheck.device.tap.self_test import the_tap

        self.tap, self.simulated = the_tap(), check.run.device == "sim"
        self.tap.layouts_in_use = self._layouts_in_use
        if self.simulated:
            self.tap.use_simulator()
        subscription = Subscription(check, observer, self.tap)
        try:
            self.tap.acquire(operators=bool(subscription.wanted))
            subscription.callback(self.tap.release)
            self._subscriptions.append(subscription)
            subscription.callback(self._unsubscribe, subscription)
            self._install_hooks(subscription.wanted)
        except BaseException:
            subscription.close()
            raise
        return subscription

    # For the hooks and the simulator

    def wants(self, method: Method) -> bool:
        return any(method in one.wanted for one in self.listening)

    def tell(self, method: Method, *arguments: Any) -> None:
        """Never raises an observer's fault."""
        for one in self.listening:
            if method in one.wanted:
                with self.tap.drained() if Observer.rows in one.wanted else contextlib.nullcontext():
                    one.deliver(method, *arguments)

    def not_checked(self, reason: str, missed: Method | None = None) -> None:
        """Tells the checks that wanted the kind of event that was `missed`, or by default any kind."""
        for one in self.listening:
            if missed in one.wanted if missed else one.wanted:
                one.check.run.not_checked(one.check, reason)

    def attempt(self, action: Callable[..., T], *arguments: Any) -> T | None:
        """Runs a hook's own part, if a test is being watched. A fault in it stays out of the test."""
        if watching := [one for one in self.listening if one.wanted]:
            try:
                return action(*arguments)
            except Exception as error:
                for one in watching:
                    one.fail(error)
        return None

    # For the engine

    def begin_test(self, checks: Iterable[Check]) -> None:
        was_logging = self.wants(Observer.rows)
        joining = self._of(checks)
        for one in joining:
            one.is_broken = False
        self.listening = tuple(dict.fromkeys([*self.listening, *joining]))
        if self.wants(Observer.rows) and not was_logging:
            self.tap.start_log(self._rows)

    def unsubscribe(self, check: Check) -> None:
        for one in self._of([check]):
            one.close()

    def flush(self, checks: Iterable[Check]) -> None:
        """Afterwards, these checks have had every event so far, and know of any that were missed."""
        if not (asking := self._of(checks)):
            return
        if self.wants(Observer.rows):
            self.tap.drain()
            self._test_on_device()
        for problem in filter(None, [self.tap.problem()]):  # Asking clears it, so everyone is told.
            for one in self.listening:
                one.check.run.not_checked(one.check, problem)
        for one in asking:
            for problem in self._lasting_problems if one.wanted else ():
                one.check.run.not_checked(one.check, problem)

    def end_test(self, checks: Iterable[Check]) -> None:
        was_logging, leaving = self.wants(Observer.rows), self._of(checks)
        self.listening = tuple(one for one in self.listening if one not in leaving)
        if was_logging and not self.wants(Observer.rows):
            self.tap.stop_log()

    def _of(self, checks: Iterable[Check]) -> list[Subscription]:
        return [one for check in checks for one in self._subscriptions if one.check is check]

    def _rows(self, batch: bytes) -> None:
        for one in self.listening:
            if Observer.rows in one.wanted:
                one.deliver(Observer.rows, batch)

    def _layouts_in_use(self) -> list[int]:
        layouts: list[int] = []
        for one in self._subscriptions:
            try:
                layouts += one.observer.layouts_in_use()
            except Exception as error:
                one.fail(error)
        return layouts

    def _install_hooks(self, wanted: set[Method]) -> None:
        """A hook is a module with `install`, and with `SERVES`: the events that it is needed for."""
        from pytest_gpucheck.instrument.dynamo import never_compiled
        from pytest_gpucheck.instrument.patches import Patches

        for entry in (Feed.attempt, Feed.tell, Feed.not_checked, Feed.wants):
            never_compiled(entry, callees=True)
        for found in pkgutil.iter_modules(importlib.import_module(_HOOKS).__path__) if wanted else ():
            hook = importlib.import_module(f"{_HOOKS}.{found.name}")
            if found.name not in self._hooks and not wanted.isdisjoint(getattr(hook, "SERVES", ())):
                self._needs_self_test |= not (self._hooks or versions.is_tested())
                self._hooks.add(found.name)
                hook.install(self, self._installed.enter_context(Patches(self._lasting_problems)))

    def _unsubscribe(self, subscription: Subscription) -> None:
        self.end_test([subscription.check])
        self._subscriptions.remove(subscription)
        if not any(one.wanted for one in self._subscriptions):
            self._installed.close()
            self._hooks.clear()
            self._lasting_problems.clear()

    def _test_on_device(self) -> None:
        """Not at the start, since initialising CUDA would break tests that fork."""
        # A child also asks from a thread, while its program goes on.
        is_at_rest = threading.get_ident() == threading.main_thread().ident
        if not (self._needs_self_test and is_at_rest and versions.import_torch().cuda.is_initialized()):
            return
        from pytest_gpucheck.device.tap import self_test

        self._needs_self_test = False
        self.tap.stop_log()
        try:
            self_test.on_device(self.tap)
        except CannotStart as error:
            self._lasting_problems.append(str(error))
        finally:
            self.tap.start_log(self._rows)


feed = Feed()
subscribe = feed.subscribe
