"""The commands that work on a whole dataset, each as a function of the same name."""
