import os
from collections import Counter

from pytest_gpucheck.checks.writes.options import LIMIT

from pytest_gpucheck.api.check import Check
from pytest_gpucheck.api.findings import Finding, Rule
from pytest_gpucheck.device import events
from pytest_gpucheck.device.feed import subscribe
from pytest_gpucheck.device.observer import Observer


class Counting(Observer):
    def __init__(self):
        self.by_site = Counter()

    def rows(self, batch):
        if os.environ.get("WRITES_IS_BROKEN"):
            raise KeyError("broken")
        rows = [events.Event(*row) for row in events.ROW.iter_unpack(batch)]
        self.by_site.update(row.site for row in rows if row.kind == events.WRITE)


class Writes(Check):
    name = "writes"
    rules = (Rule("busy-line", "One line writes too often.", "warning"),)
    needs_device = True
    outside_pytest = True
    enforcing_marker = "few_writes"

    def start(self):
        self._counting = Counting()
        self._subscription = subscribe(self, self._counting)

    def after_phase(self, test, phase):
        by_site = self._counting.by_site
        for site, count in by_site.most_common():
            if count > self.run[LIMIT]:
                location = self._subscription.tap.stack(site, self.run.sources)[0]
                del by_site[site]
                yield Finding("busy-line", f"{location} writes too often", location)
        if phase == "teardown":
            by_site.clear()
