"""What some objectives compare the model with: a reference or a teacher."""
