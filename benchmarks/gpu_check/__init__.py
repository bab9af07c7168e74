"""Makes the most of a short time on a GPU. See docs/gpu-check.md."""

# Tells the tests where the 1.5B model is, so that it is built once.
MODEL_VARIABLE = "GPU_CHECK_MODEL"
