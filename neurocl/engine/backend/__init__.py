"""The only code that knows Accelerate and DeepSpeed."""
