"""Each backend is a function `apply(plan, volumes, labels)`, which returns the views and their labels."""
