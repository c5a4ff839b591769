- id: gpucheck-scan
  name: gpucheck scan
  description: "Finds unchecked and default-stream CUDA kernel launches. Add `args: [--fix]` to fix them."
  entry: gpucheck scan
  language: python
  # These go to `pip install`. The scan needs only the standard library, so torch is not installed.
  additional_dependencies: ["--no-deps", "tomli; python_version < '3.11'"]
  files: \.cuh?$
  # Every run reads the whole project for headers and callers, so one process is fastest.
  require_serial: true
