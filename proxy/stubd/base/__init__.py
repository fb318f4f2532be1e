"""What every other package uses: errors, the log, settings and small tools for the event loop."""
