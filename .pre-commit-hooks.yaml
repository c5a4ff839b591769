- id: gpucheck-scan
  name: gpucheck scan
  description: "Finds unchecked and default-stream CUDA kernel launches. Add `args: [--fix]` to fix them."
  entry: gpucheck scan
  language: python
  # These go to `pip install`. The scan needs neither torch nor pytest, so they are not installed.
  additional_dependencies: ["--no-deps", "charset-normalizer>=3.4", "tomli; python_version < '3.11'"]
  files: \.cuh?$
  # Every run reads the whole project for headers and callers, so one process is fastest.
  require_serial: true
