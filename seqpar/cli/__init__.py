"""The `seqpar` command: one file a subcommand, each with `add_arguments` and `main`."""
