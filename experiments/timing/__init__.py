"""The harness that times a3jax (`ours`) and PyTorch (`pytorch`) on a `Setting`, each in its own `Worker`."""
