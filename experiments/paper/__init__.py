"""The A3 paper's tables and figures. docs/paper.md shows their output. Without any other files, try:

python -m experiments.paper.table1 --flagfile=experiments/paper/demo.flags
"""
