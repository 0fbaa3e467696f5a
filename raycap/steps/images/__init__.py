"""Steps that decode images, embed them, or split them anew."""
