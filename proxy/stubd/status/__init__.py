"""What a running server tells the `stubd` command, and how that command finds the server."""
