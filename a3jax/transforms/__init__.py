"""Everything that reads or rewrites a traced model.

A traced model is called a *program*. `tracing` makes one, `jaxprs` runs and edits it, and `graph` presents it
as a graph in which to match patterns.
"""
