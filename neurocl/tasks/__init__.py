"""The kinds of training. Each subpackage registers its names, and is imported in full only when a recipe needs it."""
