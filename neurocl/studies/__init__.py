"""Many runs on the same folds, and their comparison."""
