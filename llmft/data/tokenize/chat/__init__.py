"""Chats to sequences. A reply's targets are all that the model must write after the template's generation prompt."""
