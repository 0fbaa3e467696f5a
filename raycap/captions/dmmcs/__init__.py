"""DMMCS (Kaliosis et al., 2024): steers beam search toward the words that an image's tags call for."""
