"""From a data frame and a formula to named arrays, with every check of what the user gave."""
