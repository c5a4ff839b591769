import os

from pytest_gpucheck.instrument.build import cache_folder

# pytester gives each test a new home folder, where the native parts would be compiled again.
os.environ["GPUCHECK_CACHE"] = str(cache_folder())
# With these, pytest repeats each failure whole in its summary, and the tests would read other output in CI.
for name in ("CI", "BUILD_NUMBER", "GITHUB_ACTIONS", "FORCE_COLOR", "PY_COLORS"):
    os.environ.pop(name, None)
