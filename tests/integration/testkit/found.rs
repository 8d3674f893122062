//! Bugs that the simulator has found, each as the smallest story that shows it.
