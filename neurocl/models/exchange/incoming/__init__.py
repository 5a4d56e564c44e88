"""Published weights as a model to start from. A module for each family of networks gives them neurocl's names."""
