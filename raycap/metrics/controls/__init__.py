"""What a score is worth: the best prediction that ignores the image, and the gain from looking."""
