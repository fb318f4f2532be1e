"""The record of each crash, and the saved batch that `stubd replay` runs again."""
