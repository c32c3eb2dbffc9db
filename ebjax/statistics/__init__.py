"""Statistics: pure functions of the final weights. Each stands wherever an outcome's name does."""
