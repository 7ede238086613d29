"""A binary and a flag file for each analysis of the RobustBench paper. docs/analyses.md describes them."""
