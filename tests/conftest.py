import os

from pytest_gpucheck.instrument.build import cache_folder

# pytester gives each test a new home folder, where the native parts would be compiled again.
os.environ["GPUCHECK_CACHE"] = str(cache_folder())
