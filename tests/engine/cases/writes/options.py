from pytest_gpucheck.settings.settings import Setting

LIMIT = Setting("gpucheck_writes_limit", "How often one line may write to the device.", 100, "int")
SETTINGS = (LIMIT,)
MARKERS = {"few_writes": ": a line that writes too often fails this test."}
