"""The subcommands of `ibweave`."""
