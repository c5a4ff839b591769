"""A check of a project's own: no module may get float64 on the GPU, where it is many times slower."""

import pytest

from pytest_gpucheck import Check, Count, Evidence, Finding, Rule, Unchecked


class DoublePrecision(Check):
    name = "precision"
    rules = (Rule("float64-input", "A module gets a float64 tensor on the GPU"),)
    needs_device = True

    def start(self):
        import torch  # Not at the top: this module is imported even when gpucheck is off.

        self.float64 = torch.float64
        self.calls, self.found = 0, []
        self.hook = torch.nn.modules.module.register_module_forward_pre_hook(self.look_at)

    def look_at(self, module, inputs):
        self.calls += 1
        if any(getattr(value, "dtype", None) is self.float64 and value.is_cuda for value in inputs):
            # Never raise here, in the middle of the test's code. The first frame is this method's.
            self.found.append((type(module).__name__, self.run.sources.user_stack()[1:]))

    def after_phase(self, test, phase):
        calls, found, self.calls, self.found = self.calls, self.found, 0, []
        yield Count("calls", calls)
        for module, callers in found:
            if not callers:
                yield Unchecked(f"{module} was called from no code of the project")
                continue
            yield Finding(
                "float64-input",
                f"{callers[0]} passes float64 to {module}",
                callers[0],
                evidence=(Evidence(f"Call of {module}", callers),),
                why="NumPy makes float64 arrays by default, and torch keeps their type.",
                fix="add .float() where the tensor is made",
            )

    def summarize(self, counts):
        return f"{counts['calls']} module calls"

    def stop(self):
        self.hook.remove()


@pytest.hookimpl(optionalhook=True)
def pytest_gpucheck_checks():
    return [DoublePrecision]
