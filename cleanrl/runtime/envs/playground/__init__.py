"""MuJoCo Playground, whose envs run inside JAX."""
