import os

from pytest_gpucheck.device.build import cache_folder

# pytester gives each test a new home folder, where the native parts would be compiled again.
os.environ["GPUCHECK_CACHE"] = str(cache_folder())
