"""Everything that reads or rewrites a traced model.

`tracing` makes the program, `jaxprs` runs and edits it, and `graph` shows it as values to match patterns in.
"""
