"""The subcommands of `gpucheck`: a module each, with `add_arguments(parser)` and `main(arguments)`."""
