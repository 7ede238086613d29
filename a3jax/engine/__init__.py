"""Runs the rounds that attacks ask for. docs/development.md follows one image through these modules.

- An attack reads the `ledger`, and asks for `rounds` of tries.
- The `driver` deals a round among the `hosts` and their `threads`, and saves its outcome in the `journal`.
- Each thread runs a `search`, which takes its tries through the `pool` on the devices, by a `timetable`.
- The `search_model` is the user's `model` made fast, with the precision that `calibration` allows.
- The `judge` takes each point that looks like a witness to the `verdict`, which has the last word.
"""
