"""What all captioners share, and one folder for each family of models."""
