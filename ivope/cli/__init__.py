"""The `ivope` command, one thin module a subcommand."""
