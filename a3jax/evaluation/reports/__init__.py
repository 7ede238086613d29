"""An evaluation's result, and how it is saved and recognised."""
