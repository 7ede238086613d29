from a3jax.cli.main import run

run()
